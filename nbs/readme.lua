-- The home page is also README.md, one folder up. There, its links to other pages must go through nbs/.
function Link(link)
  if quarto.doc.is_format("gfm") and not link.target:match("^%a+:") and not link.target:match("^#") then
    link.target = "nbs/" .. link.target
    return link
  end
end

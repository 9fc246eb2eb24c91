-- The home page is also README.md, one folder up. There, its links to other pages must go through nbs/.
function Link(link)
  if quarto.doc.is_format("gfm") and not link.target:match("^%a+:") and not link.target:match("^#") then
    link.target = "nbs/" .. link.target
    return link
  end
end

-- Quarto shows the summary under the title only in HTML.
function Pandoc(page)
  if quarto.doc.is_format("gfm") and page.meta.description then
    page.blocks:insert(1, pandoc.Para(pandoc.utils.stringify(page.meta.description)))
    return page
  end
end

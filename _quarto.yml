# nbdev reads this file through the link nbs/_quarto.yml, so paths are relative to nbs/.
project:
  type: website
  output-dir: _docs

format:
  html:
    theme: cosmo
    css: styles.css
    toc: true
    grid:
      sidebar-width: 280px
      body-width: 860px

filters: [readme.lua]

website:
  title: jax_dataloader
  page-navigation: true
  search: true
  sidebar:
    style: docked
    search: true
    collapse-level: 1
    contents:
      - text: Home
        href: index.ipynb
      - section: Tutorials
        contents: tutorials/*
      - section: Guides
        contents: guides/*
      - benchmarks.qmd
      - section: API
        contents:
          - api/memory.ipynb
          - section: Datasets
            contents: api/datasets/*
      - section: Internals
        contents:
          - auto: ["api/*.ipynb", "!api/memory.ipynb"]
          - section: Engine
            contents: api/engine/*

# nbdev reads this file through the link nbs/_quarto.yml, so paths are relative to nbs/.
project:
  type: website
  output-dir: _docs

format:
  html:
    theme: [cosmo, styles.scss]
    code-overflow: wrap
    toc: true
    grid:
      sidebar-width: 280px
      body-width: 960px

filters: [readme.lua]

website:
  title: jax_dataloader
  page-navigation: true
  search: true
  sidebar:
    style: docked
    search: true
    collapse-level: 1

# Written during the build, from the outline in tools/sidebar.py.
metadata-files: [sidebar.yml]

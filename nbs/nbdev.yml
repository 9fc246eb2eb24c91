project:
  output-dir: _docs

website:
  title: "jax_dataloader"
  site-url: "/"
  description: "A fast data loader for JAX that resumes to the exact batch, on one laptop or many hosts"
  repo-branch: main
  repo-url: ""

format-links:
  - html
  - format: commonmark
    text: Markdown

name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.13"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: quarto-dev/quarto-actions/setup@v2
        with:
          version: 1.9.38
      - uses: mamba-org/setup-micromamba@v2
      # Types are checked on the oldest Python only: newer ones get newer libraries, with other annotations.
      - if: matrix.python == '3.11'
        run: bash .ci/run
      - if: matrix.python != '3.11'
        run: make test

name: nightly

on:
  schedule:
    - cron: "17 19 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  nightly:
    strategy:
      fail-fast: false
      matrix:
        # The parts of `make nightly`, each on a machine of its own.
        target: [slow, fresh-draws, mutation, sanitize, install-check, other-versions]
    runs-on: ubuntu-24.04
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: requirements-dev.txt
      - name: Add swap, since the largest tensors need 24 GiB
        if: matrix.target == 'slow'
        run: |
          sudo fallocate --length 12G /normkit.swap
          sudo chmod 600 /normkit.swap
          sudo mkswap /normkit.swap
          sudo swapon /normkit.swap
      - run: .ci/run ${{ matrix.target }}

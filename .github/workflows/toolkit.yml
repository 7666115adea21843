name: toolkit

on:
  workflow_dispatch:
    inputs:
      image:
        description: A container image with the CANN toolkit for Atlas A2
        default: quay.io/ascend/cann:9.1.0-910b-ubuntu22.04-py3.11

permissions:
  contents: read

jobs:
  toolkit-check:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    container: ${{ inputs.image }}
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v4
      - run: python3 -m pip install --constraint requirements-dev.txt cmake
      - name: Build with CANN's compiler, and run on its simulator
        shell: bash
        run: |
          source "$ASCEND_HOME_PATH/set_env.sh"
          make toolkit-check

name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  manylinux:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        python: [cp311, cp312, cp313, cp314, cp315]
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: pip install "cibuildwheel==3.*"
      - run: cibuildwheel --only "${{ matrix.python }}-manylinux_x86_64" --output-dir wheelhouse
        env:
          # NVIDIA's header packages install on nothing older.
          CIBW_MANYLINUX_X86_64_IMAGE: manylinux_2_28
          # Without a GPU the installation check passes in lax, so the native module is loaded too.
          CIBW_TEST_COMMAND: >-
            python -m jax_cudnn_conv &&
            python -c "from jax_cudnn_conv._runtime import native; native()"
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.python }}
          path: wheelhouse/*.whl
          if-no-files-found: error

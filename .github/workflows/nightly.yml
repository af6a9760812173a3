name: Nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: nightly-${{ github.ref }}

jobs:
  # A checkpoint's graph can take more memory than a hosted runner has to spare.
  cpu:
    uses: ./.github/workflows/night.yml
    with:
      name: cpu
      options: --skip pretrained-graph
    secrets:
      HF_TOKEN: ${{ secrets.HF_TOKEN }}

  newest:
    uses: ./.github/workflows/night.yml
    with:
      name: newest
      tox-env: newest
      options: --skip pretrained-graph
    secrets:
      HF_TOKEN: ${{ secrets.HF_TOKEN }}

  public:
    strategy:
      fail-fast: false
      matrix:
        library: [mindone, mindcv, mindformers]
    runs-on: ubuntu-latest
    timeout-minutes: 120
    env:
      PIP_NO_CACHE_DIR: "1"
      HF_TOKEN: ${{ secrets.HF_TOKEN }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      - name: Make room for the frameworks
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: pip install tox
      - run: tox -e ${{ matrix.library }}

  # To opt in, register a runner with these labels, and set the repository variable to its cards,
  # such as 0,1,2,3.
  ascend:
    if: ${{ vars.PARITY_ASCEND_CARDS }}
    uses: ./.github/workflows/night.yml
    with:
      name: ascend
      runner: '["self-hosted", "ascend"]'
      options: --device ascend:${{ vars.PARITY_ASCEND_CARDS }} --skip tests,scoreboard
    secrets:
      HF_TOKEN: ${{ secrets.HF_TOKEN }}

  gpu:
    if: ${{ vars.PARITY_GPU_CARDS }}
    uses: ./.github/workflows/night.yml
    with:
      name: gpu
      runner: '["self-hosted", "gpu"]'
      options: >-
        --device gpu:${{ vars.PARITY_GPU_CARDS }}
        --reference-device gpu:${{ vars.PARITY_GPU_CARDS }}
        --skip tests,scoreboard
    secrets:
      HF_TOKEN: ${{ secrets.HF_TOKEN }}

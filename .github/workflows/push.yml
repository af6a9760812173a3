name: Push

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: push-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    env:
      PIP_NO_CACHE_DIR: "1"
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: |
            3.15
            3.12
      - name: Make room for the frameworks and the checkpoints
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: .ci/run
      - name: Write the summary
        if: ${{ !cancelled() && hashFiles('reports/results.json') }}
        run: |
          .venv/bin/parity report --markdown reports/summary.md
          cat reports/summary.md >> "$GITHUB_STEP_SUMMARY"
      - name: Keep the report
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v6
        with:
          name: report-${{ github.run_attempt }}
          path: reports
          retention-days: 14

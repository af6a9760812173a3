name: One nightly job

on:
  workflow_call:
    inputs:
      name:
        description: Names the job's history and its artifact.
        type: string
        required: true
      runner:
        description: The runner's labels, as JSON.
        type: string
        default: '["ubuntu-latest"]'
      tox-env:
        type: string
        default: nightly
      options:
        description: For parity nightly, separated by spaces.
        type: string
        default: ""
    secrets:
      HF_TOKEN:
        required: false

permissions:
  contents: read

jobs:
  night:
    name: ${{ inputs.name }}
    runs-on: ${{ fromJSON(inputs.runner) }}
    timeout-minutes: 360
    env:
      HISTORY: reports/nightly/history.json
      HISTORY_KEY: history-${{ inputs.name }}-${{ github.run_id }}-${{ github.run_attempt }}
      PIP_NO_CACHE_DIR: "1"
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - if: ${{ runner.environment == 'github-hosted' }}
        uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      - name: Make room for the frameworks and the checkpoints
        if: ${{ runner.environment == 'github-hosted' }}
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Restore the history
        uses: actions/cache/restore@v5
        with:
          path: ${{ env.HISTORY }}
          key: ${{ env.HISTORY_KEY }}
          restore-keys: history-${{ inputs.name }}-
      - name: Run
        shell: bash
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
          OPTIONS: ${{ inputs.options }}
          TOXENV: ${{ inputs.tox-env }}
        run: |
          python3.12 -m venv "$RUNNER_TEMP/tox"
          "$RUNNER_TEMP/tox/bin/pip" install --quiet 'tox>=4,<5'
          read -ra options <<< "$OPTIONS"
          # Interrupted ahead of the job's limit, the run still writes its report.
          timeout --signal=INT 330m "$RUNNER_TEMP/tox/bin/tox" -- "${options[@]}"
      - name: Write the summary
        if: ${{ !cancelled() && hashFiles('reports/summary.md') }}
        run: cat reports/summary.md >> "$GITHUB_STEP_SUMMARY"
      - name: Save the history
        if: ${{ !cancelled() && hashFiles(env.HISTORY) }}
        uses: actions/cache/save@v5
        with:
          path: ${{ env.HISTORY }}
          key: ${{ env.HISTORY_KEY }}
      - name: Keep the report and the history
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v6
        with:
          name: nightly-${{ inputs.name }}-${{ github.run_attempt }}
          path: reports
          retention-days: 30

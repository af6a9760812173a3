self-hosted-runner:
  labels: [ascend, gpu]

# The kernels and winners of model.py, as an H200 recorded them with torch 2.11 and Triton 3.6.0.
# The recording's graph entries are left out, since they hold only for that GPU and that build of torch.
version: 1
name: model
kernels:
  - name: compiled
    recording: recorded.jsonl

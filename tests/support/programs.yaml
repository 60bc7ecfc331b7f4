# What zoo.py and layers.py launch on an H100, as `build-farm record` noted it there.
version: 1
name: programs
targets: [sm_90]
python_path: [., ../../manifests/kernels]
kernels:
  - {name: programs, recording: programs.jsonl}

version: 1
name: argument-types
targets: [sm_90]
kernels:
  - {name: types, source: argument_types.hip, function: "every_type<float>", block: 1}

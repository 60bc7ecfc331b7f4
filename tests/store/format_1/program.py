"""Launches a kernel of every entry of frozen.yaml that `run` can serve. The argument is torch's device."""

import sys

import frozen_ops
import torch

x = torch.ones(4096, device=sys.argv[1])
frozen_ops.scale[(1,)](x, 100, BLOCK=128)
frozen_ops.tuned[(1,)](x, 2048)
frozen_ops.picky[(1,)](x, BLOCK=64)
frozen_ops.host(x[:17])
frozen_ops.recorded(x)

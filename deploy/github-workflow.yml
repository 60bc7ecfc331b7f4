# Copy this to .github/workflows/ in the repository of your kernels. docs/guides/ci.md lists what it expects.
name: kernels

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read
  id-token: write

concurrency: kernels-${{ github.ref }}

env:
  MANIFEST: manifests/serving.yaml
  RELEASE: serving
  CACHE: s3://${{ vars.KERNEL_BUCKET }}/cache
  REMOTE: s3://${{ vars.KERNEL_BUCKET }}/releases
  AWS_EC2_METADATA_DISABLED: "true"

jobs:
  # A pull request takes from the cache, and can add nothing to it. One from a fork has no role, and builds all.
  check:
    if: github.event_name == 'pull_request'
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: {python-version: "3.12", cache: pip}
      - run: pip install -r requirements.txt
      - if: github.event.pull_request.head.repo.full_name == github.repository
        uses: aws-actions/configure-aws-credentials@v4
        with:
          role-to-assume: ${{ vars.KERNEL_READ_ROLE }}
          aws-region: ${{ vars.AWS_REGION }}
      - if: github.event.pull_request.head.repo.full_name == github.repository
        run: build-farm build "$MANIFEST" --cache "$CACHE" --cache-read-only
      - if: github.event.pull_request.head.repo.full_name != github.repository
        run: build-farm build "$MANIFEST"

  shard:
    if: github.event_name == 'push'
    runs-on: ubuntu-24.04
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2, 3, 4]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: {python-version: "3.12", cache: pip}
      - run: pip install -r requirements.txt
      - uses: aws-actions/configure-aws-credentials@v4
        with:
          role-to-assume: ${{ vars.KERNEL_WRITE_ROLE }}
          aws-region: ${{ vars.AWS_REGION }}
      - run: build-farm build "$MANIFEST" --cache "$CACHE" --shard "$SHARD"
        env:
          SHARD: ${{ matrix.shard }}/${{ strategy.job-total }}

  # It also runs after a shard has failed: it compiles what is missing, and reports every failure in one place.
  publish:
    needs: shard
    if: ${{ !cancelled() && github.event_name == 'push' }}
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: {python-version: "3.12", cache: pip}
      - run: pip install -r requirements.txt
      - uses: aws-actions/configure-aws-credentials@v4
        with:
          role-to-assume: ${{ vars.KERNEL_WRITE_ROLE }}
          aws-region: ${{ vars.AWS_REGION }}
      - run: build-farm build "$MANIFEST" --cache "$CACHE" --tag "$GITHUB_SHA"
      # Only this step sees the key, and it imports no kernel.
      - run: |
          build-farm push "$RELEASE:$GITHUB_SHA" --to "$REMOTE"
          build-farm push "$RELEASE" --to "$REMOTE"
        env:
          BUILD_FARM_SIGNING_KEY: ${{ secrets.BUILD_FARM_SIGNING_KEY }}

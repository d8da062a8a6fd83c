# Deploys a Nomad job at each push to main. Copy it to .github/workflows/deploy.yml.
# docs/deploy.md explains the settings.
name: deploy

on:
  push:
    branches: [main]

permissions:
  contents: read

# A second deploy would supersede the first, so each waits for its turn.
concurrency:
  group: deploy-production
  cancel-in-progress: false

jobs:
  deploy:
    # A runner that has tagway installed, and reaches Nomad and tagway's admin listener.
    runs-on: self-hosted
    environment: production
    timeout-minutes: 35
    steps:
      - uses: actions/checkout@v4
      - name: Deploy, and wait for the verdict
        run: tagway deploy shop.nomad.hcl --var "release=$GITHUB_SHA" --timeout 30m
        env:
          NOMAD_ADDR: ${{ vars.NOMAD_ADDR }}
          NOMAD_TOKEN: ${{ secrets.NOMAD_TOKEN }}
          TAGWAY_ADMIN: ${{ vars.TAGWAY_ADMIN }}
          TAGWAY_TOKEN: ${{ secrets.TAGWAY_TOKEN }}

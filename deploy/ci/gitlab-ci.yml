# Deploys a Nomad job at each push to the default branch. Add it to .gitlab-ci.yml.
# Set NOMAD_ADDR, NOMAD_TOKEN, TAGWAY_ADMIN and TAGWAY_TOKEN as CI/CD variables, and mask the tokens.
# docs/deploy.md explains them.
deploy:
  stage: deploy
  # A runner that has tagway installed, and reaches Nomad and tagway's admin listener.
  tags: [deploy]
  environment: production
  # A second deploy would supersede the first, so each waits for its turn.
  resource_group: production
  timeout: 35m
  rules:
    - if: $CI_COMMIT_BRANCH == $CI_DEFAULT_BRANCH
  script:
    - tagway deploy shop.nomad.hcl --var "release=$CI_COMMIT_SHA" --timeout 30m

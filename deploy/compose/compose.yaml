# Consul, tagway and a sample app in two colors. docs/install.md says what to try.
name: tagway

services:
  tagway:
    build: ../..
    command: [run, --consul, "http://consul:8500"]
    environment:
      TAGWAY_ADMIN: 0.0.0.0:9900
      TAGWAY_TOKEN: ${TAGWAY_TOKEN:?set it to a secret of your choice, to guard the admin listener}
    ports:
      - 127.0.0.1:8080:8080
      - 127.0.0.1:9900:9900
    volumes:
      - state:/var/lib/tagway
    # Above the drain timeout of 30s.
    stop_grace_period: 40s
    depends_on:
      consul:
        condition: service_healthy

  # A development agent: it has no ACLs, and forgets the traffic policy when it stops.
  consul:
    image: hashicorp/consul:1.20
    command: [agent, -dev, -client=0.0.0.0, -config-file=/etc/shop.hcl]
    volumes:
      - ./shop.hcl:/etc/shop.hcl:ro
    healthcheck:
      test: [CMD, consul, catalog, services]
      interval: 2s
      retries: 15

  shop-blue:
    image: hashicorp/http-echo:1.0
    command: [-listen=:5678, -text=blue]

  shop-green:
    image: hashicorp/http-echo:1.0
    command: [-listen=:5678, -text=green]

volumes:
  state:

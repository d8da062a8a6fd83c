services {
  name    = "shop"
  id      = "shop-blue"
  address = "shop-blue"
  port    = 5678
  tags    = ["blue", "tagway.route=/"]

  check {
    http     = "http://shop-blue:5678/health"
    interval = "2s"
  }
}

services {
  name    = "shop"
  id      = "shop-green"
  address = "shop-green"
  port    = 5678
  tags    = ["green", "tagway.route=/"]

  check {
    http     = "http://shop-green:5678/health"
    interval = "2s"
  }
}

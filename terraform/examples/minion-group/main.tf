# Salt minions on a managed instance group. The apply ends when every member of the new template
# has joined the master and its highstate has succeeded. A failing state stops it, and is named.

module "minion" {
  source = "../../modules/guest"
  salt   = { masters = [var.salt_master], highstate = true }
}

resource "google_compute_instance_template" "web" {
  name_prefix  = "web-"
  machine_type = "e2-small"
  labels       = merge(module.minion.labels, { role = "web" })
  metadata     = module.minion.metadata

  disk {
    source_image = var.image
  }
  network_interface {
    network = "default"
  }
  service_account {
    email  = var.service_account
    scopes = ["cloud-platform"]
  }

  lifecycle {
    create_before_destroy = true
  }
}

resource "google_compute_instance_group_manager" "web" {
  name               = "web"
  base_instance_name = "web"
  target_size        = var.size

  version {
    instance_template = google_compute_instance_template.web.self_link
  }
  update_policy {
    type                  = "PROACTIVE"
    minimal_action        = "REPLACE"
    max_surge_fixed       = 1
    max_unavailable_fixed = 0
  }
}

module "rollout" {
  source        = "../../modules/wait"
  url           = var.broker_url
  token         = var.broker_token
  wait_for      = "highstate"
  timeout       = 1800
  include_facts = true
  fleet = {
    project    = var.project
    group      = google_compute_instance_group_manager.web.name
    template   = google_compute_instance_template.web.name
    min_size   = var.size
    max_failed = 0
  }
}

output "addresses" {
  value = { for vm in module.rollout.instances : vm.minion_id => vm.internal_ip }
}

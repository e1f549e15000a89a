# The broker's identity, allowed the four calls that it makes and nothing else.

resource "google_service_account" "broker" {
  project      = var.project
  account_id   = var.account_id
  display_name = "Bootstrap broker"
}

resource "google_project_iam_custom_role" "broker" {
  for_each = coalesce(var.watched_projects, toset([var.project]))

  project     = each.key
  role_id     = var.role_id
  title       = "Bootstrap broker"
  description = "Lists VMs and reads their guest attributes and serial ports."
  permissions = [
    "compute.instances.get",
    "compute.instances.getGuestAttributes",
    "compute.instances.getSerialPortOutput",
    "compute.instances.list",
  ]
}

resource "google_project_iam_member" "broker" {
  for_each = google_project_iam_custom_role.broker

  project = each.key
  role    = each.value.name
  member  = google_service_account.broker.member
}

# Turns the variables into one GET /v1/wait, and its answer into outputs.

locals {
  question = merge(var.instance, { "for" = var.wait_for, equals = var.equals }, [
    for fleet in(var.fleet[*]) : {
      project  = fleet.project
      count    = fleet.min_size
      zone     = fleet.zone
      group    = one([for link in fleet.group[*] : basename(link)])
      template = one([for link in fleet.template[*] : basename(link)])
    }
  ]...)
  labels = [for key, value in try(var.fleet.labels, {}) : "label=${urlencode("${key}=${value}")}"]
  query = join("&", concat(
    [for name, value in local.question : "${name}=${urlencode(value)}" if value != null],
    local.labels,
  ))

  # These change how the question is asked, so changing them doesn't move the wait to the apply.
  options = {
    timeout    = var.timeout
    until      = var.until
    max_failed = try(var.fleet.max_failed, null)
    # The broker remembers by this id that the fleet was ready once. Later plans then take it as it is.
    gate = one(terraform_data.fleet[*].id)
  }
  include = compact([
    coalesce(var.include_attributes, var.fleet == null) ? "attributes" : "",
    var.include_facts ? "facts" : "",
  ])

  base_url = trimsuffix(trimspace(var.url), "/")
  wait_url = join("&", concat(
    ["${local.base_url}/v1/wait?${try(terraform_data.fleet[0].output, local.query)}"],
    [for name, value in local.options : "${name}=${urlencode(value)}" if value != null],
    formatlist("include=%s", local.include),
  ))
}

# A new instance id is unknown until the apply, which moves the wait there. A group's new size is
# known early, so the plan would wait for members that only the apply creates. This hides it.
resource "terraform_data" "fleet" {
  count = var.enabled && var.fleet != null ? 1 : 0
  input = local.query
}

module "request" {
  source = "./request"
  count  = var.enabled ? 1 : 0

  url         = local.wait_url
  token       = trimspace(var.token)
  ca_cert_pem = var.ca_cert_pem
  timeout     = var.timeout
  retries     = var.retries
}

# OpenTofu skips an output that nothing uses, and its check with it. This uses it.
resource "terraform_data" "answered" {
  count = var.enabled ? 1 : 0
  input = module.request[0].body != null
}

locals {
  # No `try` around the decoding: it would do the work twice.
  instances = jsondecode(coalesce(one(module.request[*].body), "{\"instances\": []}")).instances
  instance  = var.fleet == null ? one(local.instances) : null

  zones_by_name = { for vm in local.instances : vm.name => vm.zone... }
  values = {
    for vm in local.instances :
    (length(local.zones_by_name[vm.name]) == 1 ? vm.name : "${vm.zone}/${vm.name}") => vm.value
  }

  # A provisioner takes one key, and fails unless it is of the type that it negotiates first.
  host_key_types = ["ecdsa-sha2-nistp256", "ecdsa-sha2-nistp384", "ecdsa-sha2-nistp521", "ssh-rsa", "ssh-ed25519"]
  host_keys = {
    for name, keys in local.values :
    name => coalesce([for type in local.host_key_types : lookup(keys, type, "")]...) if var.wait_for == "host_keys"
  }
}

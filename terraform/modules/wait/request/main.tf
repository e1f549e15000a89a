# The request itself. Every output of the wait module passes through this one output, so a failed
# wait holds back all that depends on any of them, and is reported once.

terraform {
  required_providers {
    http = { source = "hashicorp/http", version = ">= 3.4" }
  }
}

variable "url" { type = string }
variable "ca_cert_pem" { type = string }
variable "timeout" { type = number }
variable "retries" { type = number }

variable "token" {
  type      = string
  sensitive = true
}

# No postcondition here: with one, any edit of the VM would put the read off until the apply, and
# everything made from the answer would be replaced.
data "http" "wait" {
  url                = var.url
  request_headers    = { Authorization = "Bearer ${var.token}" }
  ca_cert_pem        = try(trimprefix(var.ca_cert_pem, "\uFEFF"), null) # Windows saves a byte-order mark
  request_timeout_ms = ceil(var.timeout + 30) * 1000

  retry {
    attempts = var.retries
  }
}

locals {
  status = data.http.wait.status_code
  ready  = local.status == 200 && strcontains(data.http.wait.response_body, "\"instances\"")
  # Terraform works out an error message even when all is well, so spare it a large answer.
  problem = local.ready ? "" : data.http.wait.response_body
}

output "body" {
  # A destroy passes over the failed check, and goes on with this value.
  value = local.ready ? data.http.wait.response_body : null

  precondition {
    condition = local.ready
    # The detail can quote a guest, whose control characters must not reach a terminal.
    error_message = try(
      "The broker answered ${local.status}: ${replace(jsondecode(local.problem).detail, "/[\\p{Cc}\\p{Cf}]/", " ")}",
      "This is not a broker's answer (HTTP ${local.status}). Check the module's url.",
    )
  }
}

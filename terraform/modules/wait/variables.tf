variable "url" {
  description = "The broker's address, such as https://broker.internal:8080."
  type        = string
  nullable    = false

  validation {
    condition     = can(regex("^https?://[^/?#@\\s]+(/[^?#\\s]*)?$", trimspace(var.url)))
    error_message = "Give the broker's address as https://HOST[:PORT], without a password or a query."
  }
}

variable "token" {
  description = "A token with the read scope. Terraform keeps it in the state."
  type        = string
  sensitive   = true
  nullable    = false

  validation {
    condition     = !var.enabled || can(regex("^[!-~]+$", trimspace(var.token)))
    error_message = "Give the one line that `broker token create NAME --scope read` prints."
  }
}

variable "ca_cert_pem" {
  description = "The certificate of a private authority that signed the broker's."
  type        = string
  default     = null
}

variable "wait_for" {
  description = "key, joined, ready, highstate, host_keys, NAMESPACE/KEY or NAMESPACE/."
  type        = string
  nullable    = false

  validation {
    condition     = can(regex("^(key|joined|ready|highstate|host_keys|[\\w-]+/[\\w-]*)$", var.wait_for))
    error_message = "Wait for key, joined, ready, highstate, host_keys, NAMESPACE/KEY, or NAMESPACE/ with its slash."
  }
}

variable "equals" {
  description = "With NAMESPACE/KEY, the value to wait for."
  type        = string
  default     = null

  validation {
    condition     = var.equals == null || can(regex("/.", var.wait_for))
    error_message = "Only a wait for NAMESPACE/KEY can have `equals`."
  }
}

variable "instance" {
  description = "The VM to wait for. Pass the google_compute_instance itself."
  type = object({
    project     = string
    zone        = string
    name        = string
    instance_id = optional(string)
  })
  default = null

  validation {
    condition     = (var.instance == null) != (var.fleet == null)
    error_message = "Give either `instance` or `fleet`."
  }
}

variable "fleet" {
  description = "The VMs to wait for, and how many at least. A group or template may be a link."
  type = object({
    project    = string
    min_size   = number
    max_failed = optional(number)
    labels     = optional(map(string), {})
    group      = optional(string)
    template   = optional(string)
    zone       = optional(string)
  })
  default = null

  validation {
    condition     = var.fleet == null || can(regex("^[1-9][0-9]*$", var.fleet.min_size))
    error_message = "The fleet's min_size is a whole number, 1 or more. For an empty group, set enabled = false."
  }
}

variable "include_attributes" {
  description = "Whether to fetch every guest attribute too. By default yes for a VM, no for a fleet."
  type        = bool
  default     = null
}

variable "include_facts" {
  description = "Whether to fetch each VM's addresses, labels, group and template too."
  type        = bool
  default     = false
  nullable    = false
}

variable "timeout" {
  description = "How many seconds to wait."
  type        = number
  default     = 300
  nullable    = false

  validation {
    condition     = var.timeout >= 0 && var.timeout <= 3600
    error_message = "The timeout is from 0 to 3600 seconds."
  }
}

variable "until" {
  description = "An RFC 3339 time after which the broker answers at once, with what it knows."
  type        = string
  default     = null

  validation {
    condition     = var.until == null || can(timeadd(var.until, "0s"))
    error_message = "Give a time such as 2027-01-02T10:00:00Z, or timeadd(VM.creation_timestamp, \"15m\")."
  }
}

variable "retries" {
  description = "How often to ask again, after 1, 2, 4... seconds, while the broker is down or restarting."
  type        = number
  default     = 5
  nullable    = false

  validation {
    condition     = can(regex("^[0-9]+$", var.retries))
    error_message = "The retries are a whole number, 0 or more."
  }
}

variable "enabled" {
  description = "If false, the broker is not asked and the outputs are empty."
  type        = bool
  default     = true
  nullable    = false
}

variable "labels" {
  description = "The labels by which a source of the broker selects the VM, and any others."
  type        = map(string)
  default     = { salt = "minion" }
  nullable    = false

  validation {
    condition = alltrue([
      for key, value in var.labels :
      can(regex("^[\\p{Ll}\\p{Lo}][\\p{Ll}\\p{Lo}\\p{N}_-]{0,62}=[\\p{Ll}\\p{Lo}\\p{N}_-]{0,63}$", "${key}=${value}"))
    ])
    error_message = "A label's key and value are up to 63 lower-case letters, digits, _ and -. The key starts with a letter."
  }
}

variable "metadata" {
  description = "More metadata for the VM."
  type        = map(string)
  default     = {}
  nullable    = false

  validation {
    condition = !anytrue([
      for key in keys(var.metadata) :
      can(regex("^(bootstrap-.*|startup-script(-url)?|enable-guest-attributes|gce-container-declaration)$", key))
      || (key == "user-data" && var.container != null)
    ])
    error_message = "Leave start-up scripts, containers, enable-guest-attributes and bootstrap-* to the module's own variables."
  }
}

variable "salt" {
  description = "The minion's settings. Without them no key is made."
  type = object({
    masters       = list(string)
    master_finger = optional(string)
    minion_id     = optional(string)
    key_attribute = optional(string)
    highstate     = optional(bool, false)
  })
  default = null

  validation {
    condition     = var.salt == null || can(regex("^[][\\w.:-]+(,[][\\w.:-]+)*$", join(",", [for host in var.salt.masters : trimspace(host)])))
    error_message = "Give at least one master, each a host name or an address."
  }
  validation {
    condition     = try(var.salt.master_finger, null) == null || can(regex("^([[:xdigit:]]{2}:){31}[[:xdigit:]]{2}$", trimspace(var.salt.master_finger)))
    error_message = "The master_finger is 32 pairs of hex digits, joined by colons. docs/salt.md shows how to get it."
  }
  validation {
    condition     = try(var.salt.minion_id, null) == null || can(regex("^[[:alnum:]][\\w.-]*$", replace(var.salt.minion_id, "/\\{(name|zone|project|instance_id|hostname)\\}/", "x")))
    error_message = "The minion_id may hold letters, digits, dots, dashes, underscores, {name}, {zone}, {project}, {instance_id} and {hostname}."
  }
  validation {
    condition     = try(var.salt.key_attribute, null) == null || can(regex("^[\\w-]+/[\\w-]+$", var.salt.key_attribute))
    error_message = "The key_attribute is NAMESPACE/KEY."
  }
}

variable "proof" {
  description = "Demand that root vouches for the VM's keys on serial port 4. Turn it off only for a machine that lacks the port."
  type        = bool
  default     = true
  nullable    = false
}

variable "startup_script" {
  description = "Your start-up script, passed on unaltered. Read it with file(), not templatefile()."
  type        = string
  default     = null

  validation {
    # Base64 counts bytes, where length() counts characters.
    condition     = var.startup_script == null ? true : length(replace(base64encode(var.startup_script), "=", "")) * 3 / 4 < 262145
    error_message = "Compute Engine takes a script of at most 256 KiB. Have a short one fetch the rest."
  }
}

variable "environment" {
  description = "The script's environment variables: strings, numbers, bools, or lists, which arrive one item a line."
  type        = any
  default     = {}
  nullable    = false

  validation {
    condition     = can([for name in keys(var.environment) : regex("^[A-Za-z_]\\w{0,113}$", name)])
    error_message = "The environment is a map whose keys are variable names: letters, digits and _, with no digit first."
  }
  validation {
    condition = can([
      for value in values(var.environment) :
      try(regex("^[^\\x00]*$", value), [for item in tolist(value) : regex("^[^\\x00\\n]+$", item)])
    ])
    error_message = "A value is a string, number or bool without NUL, or a list of them that are neither empty nor span lines. Use jsonencode() for anything else."
  }
}

variable "container" {
  description = "A container to run, on Container-Optimized OS."
  type = object({
    image           = string
    command         = optional(list(string), [])
    args            = optional(list(string), [])
    environment     = optional(map(string), {})
    ports           = optional(list(string), [])
    volumes         = optional(list(string), [])
    google_registry = optional(bool, false)
  })
  default = null

  validation {
    condition     = var.container == null || can(regex("^[[:alnum:]][\\w.:/@-]*$", var.container.image))
    error_message = "The image is a reference such as HOST/PATH/NAME:TAG."
  }
  validation {
    condition     = var.container == null || can([for name in keys(var.container.environment) : regex("^[A-Za-z_][\\w.-]*$", name)])
    error_message = "The container's variables are named with letters, digits, _, . and -, with a letter or _ first."
  }
  validation {
    condition = var.container == null || can(regex("^[^\\x00]*$", join("", concat(
      var.container.command, var.container.args, var.container.ports, var.container.volumes, values(var.container.environment),
    ))))
    error_message = "A container's arguments and values can't be null or hold a NUL."
  }
}

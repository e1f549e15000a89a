# The guest script is static. All that varies travels in metadata keys of its own, so no value is
# ever pasted into a script's text.

locals {
  metadata = merge(
    {
      enable-guest-attributes = "TRUE"
      startup-script          = file("${path.module}/guest.sh")
      bootstrap-script        = var.startup_script
      bootstrap-proof         = var.proof ? "serial" : null
    },
    { for name, value in var.environment : "bootstrap-env-${name}" => try(tostring(value), join("\n", value)) },
    one([
      for salt in var.salt[*] : {
        bootstrap-salt-master        = join(",", salt.masters)
        bootstrap-salt-master-finger = salt.master_finger
        bootstrap-salt-highstate     = salt.highstate ? "true" : null
        bootstrap-minion-id          = salt.minion_id
        bootstrap-key-attribute      = salt.key_attribute
      }
    ]),
    one(local.container_metadata),
  )
}

check "line_ends" {
  assert {
    condition     = !can(regex("^\\x{FEFF}?(#!.*sh( .*)?|[^#\\n\\x{FEFF}].*|#[^!\\n].*)?\\r\\n", var.startup_script))
    error_message = "The start-up script has CRLF line ends, which a shell misreads, so the VM will report a failure. Save it with LF."
  }
}

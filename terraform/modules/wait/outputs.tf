output "value" {
  description = "The VM's key or attribute; for NAMESPACE/, a map of its keys."
  value       = try(local.instance.value, "")
}

output "host_key" {
  description = "With wait_for = \"host_keys\": the VM's key for a provisioner's connection."
  # Null or "" would turn the provisioner's check off.
  value = coalesce(var.fleet == null ? one(values(local.host_keys)) : null, "none")
}

output "host_keys" {
  description = "The same for each VM of a fleet, named as in `values`."
  value       = local.host_keys
}

output "minion_id" {
  description = "The VM's minion id."
  value       = try(local.instance.minion_id, "")
}

output "guest_attributes" {
  description = "All of the VM's attributes, as namespace => key => value."
  value       = try(local.instance.guest_attributes, {})
}

output "values" {
  description = "Each VM's value, by its name; by ZONE/NAME where two share a name."
  value       = local.values
}

output "instances" {
  description = "Each VM's project, zone, name, instance_id, minion_id, value, and what was included."
  value       = local.instances
}

output "audience" {
  description = "The broker's address, known no sooner than the wait can start. A token made from it is fresh."
  value       = substr(local.wait_url, 0, length(local.base_url))
}

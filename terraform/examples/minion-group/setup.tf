terraform {
  required_providers {
    google = { source = "hashicorp/google", version = ">= 6.10" }
  }
}

provider "google" {
  project = var.project
  zone    = var.zone
}

variable "project" { type = string }

variable "zone" {
  type    = string
  default = "europe-west1-c"
}

variable "broker_url" { type = string }

variable "broker_token" {
  type      = string
  sensitive = true
}

variable "image" {
  description = "An image that has salt-minion installed."
  type        = string
}

variable "service_account" {
  description = "One that the broker's source lists in service_accounts."
  type        = string
}

variable "salt_master" {
  type    = string
  default = "salt"
}

variable "size" {
  type    = number
  default = 3
}

# A container as a systemd unit, written by cloud-init.
#
# The user's values appear in one place only: single-quoted, in a shell script. The unit is fixed
# text, since systemd would expand % and $ in them, and yamlencode writes the cloud-init file.

locals {
  container_name = "bootstrap-container"
  run_path       = "/etc/${local.container_name}.sh"

  docker_run = flatten([
    for container in var.container[*] : [
      ["docker", "run", "--rm", "--name=${local.container_name}"],
      [for name, value in container.environment : "--env=${name}=${value}"],
      [for port in container.ports : "--publish=${port}"],
      [for volume in container.volumes : "--volume=${volume}"],
      [for index, word in container.command : "--entrypoint=${word}" if index == 0],
      container.image,
      [for index, word in container.command : word if index > 0],
      container.args,
    ]
  ])

  container_metadata = [
    for container in var.container[*] : {
      bootstrap-container-name  = local.container_name
      bootstrap-container-image = container.image
      user-data = "#cloud-config\n${yamlencode({
        write_files = [
          {
            path        = local.run_path
            permissions = "0600"
            content = templatefile("${path.module}/container.sh.tftpl", {
              name     = local.container_name
              registry = container.google_registry ? split("/", container.image)[0] : null
              has_salt = var.salt != null
              command  = join(" ", [for word in local.docker_run : "'${replace(word, "'", "'\\''")}'"])
            })
          },
          {
            path        = "/etc/systemd/system/${local.container_name}.service"
            permissions = "0644"
            content     = local.unit
          },
        ]
        runcmd = [
          ["systemctl", "daemon-reload"],
          ["systemctl", "start", "--no-block", "${local.container_name}.service"],
        ]
      })}"
    }
  ]

  # Not after gcr-online.target, as Google's sample is: that holds up a VM with no route to gcr.io,
  # whatever its registry. A pull that comes too early is tried again by the restart.
  unit = <<-UNIT
    [Unit]
    Description=The VM's container
    Wants=network-online.target docker.service
    After=network-online.target docker.service

    [Service]
    StateDirectory=${local.container_name}
    Environment=HOME=/var/lib/${local.container_name}
    ExecStart=/bin/sh ${local.run_path}
    ExecStop=-/usr/bin/docker stop ${local.container_name}
    Restart=always
    RestartSec=5
  UNIT
}

#!/bin/sh
# The bootstrap broker's guest script: a VM's `startup-script`, safe to run at every boot.
#
# It gives the Salt minion a key pair of its own and publishes the public half, runs your start-up
# script, and publishes `ready` or `failed: why`. With --rotate it only replaces the pair.
# Its parameters are the `bootstrap-*` metadata keys, listed in docs/guest-script.md.
set -u

SERVER="http://${GCE_METADATA_HOST:-metadata.google.internal}/computeMetadata/v1"
ROOT=${BOOTSTRAP_ROOT:-}
BOM=$(printf '\357\273\277')
CR=$(printf '\r')

log() { printf 'bootstrap: %s\n' "$*" >&2; }

# End the current step, leaving the reason for `step` to report.
fail() {
  printf '%s' "$*" >"$work/why"
  exit 1
}

# --- The metadata server ---------------------------------------------------------------------

# Guest attributes allow 3 queries a second and 10 a minute. A file counts them across subshells.
pace() {
  spent=$(wc -l <"$work/queries")
  echo >>"$work/queries"
  if [ "$spent" -eq 0 ]; then
    return
  elif [ $((spent % 10)) -eq 0 ]; then
    sleep 60
  elif [ $((spent % 10 % 3)) -eq 0 ]; then
    sleep 1
  fi
}

# request PATH [CURL OPTION...]: the answer lands in $work/body. False on a 404.
request() {
  path=$1
  shift
  for pause in 0 1 2 4 8 16 30 30; do
    [ "$pause" -eq 0 ] || sleep "$pause"
    case $path in instance/guest-attributes/*) pace ;; esac
    : >"$work/body"
    code=$(curl -q --silent --noproxy '*' --max-time 10 --header 'Metadata-Flavor: Google' \
      --output "$work/body" --write-out '%{http_code}' "$@" "$SERVER/$path") || code=nothing
    case $code in
      200) return 0 ;;
      404) return 1 ;;
      403) fail "the metadata server refused $path. Set enable-guest-attributes=TRUE on this VM" ;;
      429 | 5?? | nothing) ;;
      *) break ;;
    esac
  done
  fail "the metadata server answered $code for $path. Run the guest script again"
}

fact() {
  request "$1" || fail "the metadata server has no $1"
  cat "$work/body"
}

# The instance's value, or else the project's.
metadata() { request "instance/attributes/$1" || request "project/attributes/$1"; }

trim() { sed -e "1s/^$BOM//" -e 's/^[[:space:]]*//' -e 's/[[:space:]]*$//' -e '/^$/d' "$@"; }

setting() { if metadata "bootstrap-$1"; then trim "$work/body"; fi; }

attribute() { if request "instance/guest-attributes/$1"; then cat "$work/body"; fi; }

put() {
  printf '%s' "$2" >"$work/value"
  request "instance/guest-attributes/$1" --request PUT --data-binary "@$work/value" ||
    fail "the metadata server does not take the attribute $1"
}

# A busy server may acknowledge a write and drop it, so read it back.
publish() {
  for _ in 1 2 3; do
    put "$1" "$2"
    stored=$(attribute "$1")
    [ "$stored" != "$2" ] || return 0
  done
  fail "$1 does not read back as written. Something else on this VM may be writing it"
}

unpublish() { request "instance/guest-attributes/$1" --request DELETE || true; }

# --- The minion's settings -------------------------------------------------------------------

# matches TEXT PATTERN: all of the text, on one line.
matches() { [ -n "$1" ] && [ "$(printf '%s\n' "$1" | grep -Ex -m 1 -e "$2")" = "$1" ]; }

# A top-level setting of the minion. As in Salt, the last file wins.
minion_setting() {
  for file in "$salt/minion" "$salt"/minion.d/*.conf; do
    [ ! -f "$file" ] || sed -n -e "1s/^$BOM//" -e "s/^$1 *://p" "$file" | awk 1
  done | tail -n 1 | sed 's/[[:space:]]#.*//' | tr -d "\"'" | trim
}

find_salt() {
  salt=$ROOT/etc/salt
  # Container-Optimized OS rebuilds /etc at every boot.
  if grep -qsx 'ID=cos' "$ROOT/etc/os-release"; then salt=$ROOT/var/lib/google/salt; fi
  pki=$(minion_setting pki_dir)
  case $pki in
    '') pki=$salt/pki/minion ;;
    "$ROOT"/*) ;;
    *) pki=$ROOT/$pki ;;
  esac
  stamp=$pki/bootstrap.stamp
  config=$salt/minion.d/zz-bootstrap.conf
}

read_settings() {
  masters=$(printf '%s' "$masters" | tr -s ',[:space:]' '\n' | trim)
  matches "$(printf '%s' "$masters" | tr '\n' ' ')" '[][A-Za-z0-9._: -]+' ||
    fail "bootstrap-salt-master must be host names or addresses, with commas between them"
  finger=$(setting salt-master-finger)
  finger=$(printf '%s' "$finger" | tr 'A-F' 'a-f')
  [ -z "$finger" ] || matches "$finger" '([0-9a-f]{2}:){31}[0-9a-f]{2}' ||
    fail "bootstrap-salt-master-finger must be 32 pairs of hex digits, joined by colons"
  key_attribute=$(setting key-attribute)
  matches "${key_attribute:=salt/minion-pub}" '[A-Za-z0-9_-]+/[A-Za-z0-9_-]+' ||
    fail "bootstrap-key-attribute must be NAMESPACE/KEY, such as salt/minion-pub"
  instance_id=$(fact instance/id)
}

id_from_template() {
  template=$(setting minion-id)
  [ -n "$template" ] || template='{name}.{zone}.c.{project}.internal'
  name=$(fact instance/name)
  zone=$(fact instance/zone)
  project=$(fact project/project-id)
  case $project in *:*) project=${project#*:}.${project%%:*} ;; esac
  printf '%s\n' "$template" | sed -e "s/{name}/$name/g" -e "s/{zone}/${zone##*/}/g" \
    -e "s/{project}/$project/g" -e "s/{instance_id}/$instance_id/g"
}

present_id() {
  id=$(minion_setting id)
  if [ -z "$id" ] && [ -f "$salt/minion_id" ]; then id=$(trim "$salt/minion_id"); fi
  [ -n "$id" ] || fail "this minion has signed in under an unknown id. Set id: in $salt/minion"
  printf '%s\n' "$id"
}

minion_config() {
  echo "# The guest script rewrites this at every boot, from the VM's bootstrap-* metadata."
  echo "id: '$minion_id'"
  if matches "$masters" '.*'; then
    echo "master: '$masters'"
  else
    echo 'master:'
    printf '%s\n' "$masters" | sed "s/.*/  - '&'/"
  fi
  [ -z "$finger" ] || echo "master_finger: '$finger'"
  echo 'rejected_retry: True'
  # Salt doubles the wait while it is below the maximum: 0.5, 1, 2, 4, then 8 s for good.
  echo 'acceptance_wait_time: 0.5'
  echo 'acceptance_wait_time_max: 5'
}

# Whether the master's key that the minion remembers contradicts the fingerprint in the metadata.
remembers_another_master() {
  [ -n "$finger" ] && [ -f "$pki/minion_master.pub" ] || return 1
  digest=$(trim "$pki/minion_master.pub" | grep -v '^-----' | openssl dgst -sha256 -c)
  [ "${digest##* }" != "$finger" ]
}

# --- The key pair ----------------------------------------------------------------------------

# The VM's creation time, from its identity token. Empty for a VM without a service account.
creation_time() {
  request 'instance/service-accounts/default/identity?audience=bootstrap&format=full' || return 0
  claims=$(cut -d . -f 2 "$work/body" | tr '_-' '/+')
  while [ $((${#claims} % 4)) -ne 0 ]; do claims=$claims=; done
  printf '%s' "$claims" | openssl base64 -d -A |
    sed -n 's/.*"instance_creation_timestamp": *\([0-9]*\).*/\1/p'
}

predates_vm() { [ "$(date -r "$1" +%s)" -lt "$created" ]; }

vm_is_new() { [ $(($(date +%s) - created)) -lt 3600 ]; }

# Salt saves the master's key at the first sign-in, but on a new VM the image may have brought it.
has_signed_in() {
  [ -f "$pki/minion_master.pub" ] && ! { vm_is_new && predates_vm "$pki/minion_master.pub"; }
}

# Whose pair is on the disk: stamped, signed_in or unused (all this VM's), foreign or unknown.
origin_of_pair() {
  if [ -s "$stamp" ]; then
    if grep -qx "instance_id=$instance_id" "$stamp"; then echo stamped; else echo foreign; fi
  elif [ ! -s "$pki/minion.pem" ]; then
    echo foreign
  else
    created=$(creation_time)
    if [ -z "$created" ]; then
      echo unknown
    elif predates_vm "$pki/minion.pem"; then
      if vm_is_new; then echo foreign; else echo unknown; fi
    elif has_signed_in; then
      echo signed_in
    else
      echo unused
    fi
  fi
}

# replace FILE COMMAND...: the command's output becomes the file, whole or not at all.
replace() {
  target=$1
  shift
  mkdir -p "${target%/*}"
  (umask 077 && "$@" >"$target.new")
  mv -f "$target.new" "$target"
}

# Before the start-up script has installed Salt, there is no service to act on.
minion() {
  systemctl cat salt-minion >/dev/null 2>&1 || return 0
  systemctl "$1" salt-minion || fail "salt-minion would not $1. See journalctl -u salt-minion"
}

new_private_key() { openssl genpkey -algorithm RSA -pkeyopt rsa_keygen_bits:2048 2>/dev/null; }

make_pair() {
  log "making a key pair for $minion_id"
  minion stop
  rm -f "$pki/minion.pem" "$pki/minion.pub" "$salt/minion_id"
  if remembers_another_master; then rm -f "$pki/minion_master.pub"; fi
  replace "$pki/minion.pem" new_private_key
}

# Everything that can be refused is checked before anything on the disk changes.
set_up_minion() {
  masters=$(setting salt-master)
  if [ -z "$masters" ]; then
    [ -z "$rotate" ] || fail "there is no key to rotate, since bootstrap-salt-master is not set"
    return 0
  fi
  command -v openssl >/dev/null || fail "openssl is missing. Add it to the image"
  find_salt
  read_settings

  origin=$(origin_of_pair)
  [ "$origin" != unknown ] || [ -n "$rotate" ] ||
    fail "the key pair in $pki may have come from an image: it is older than this VM, or the VM" \
      "has no service account to tell its age. Run the guest script with --rotate for a new pair"
  case $origin in
    stamped) minion_id=$(sed -n 's/^minion_id=//p' "$stamp") ;;
    signed_in) minion_id=$(present_id) ;;
    *) minion_id=$(id_from_template) ;;
  esac
  matches "$minion_id" '[A-Za-z0-9][A-Za-z0-9._-]{0,252}' ||
    fail "'$minion_id' can't be a minion id. Use letters, digits, dots, dashes and underscores," \
      "and in bootstrap-minion-id also {name}, {zone}, {project} and {instance_id}"

  if [ "$origin" = foreign ] || [ -n "$rotate" ] || [ ! -s "$pki/minion.pem" ]; then
    make_pair
  elif remembers_another_master; then
    fail "bootstrap-salt-master-finger is not that of the master which this minion knows." \
      "Correct it or, if the master has a new key, delete $pki/minion_master.pub"
  fi
  [ -s "$pki/minion.pub" ] || replace "$pki/minion.pub" openssl pkey -in "$pki/minion.pem" -pubout
  replace "$stamp" printf 'instance_id=%s\nminion_id=%s\n' "$instance_id" "$minion_id"
  if [ "$(cat "$config" 2>/dev/null)" != "$(minion_config)" ]; then
    replace "$config" minion_config
    chmod 644 "$config"
    # A minion that already works keeps running, and reads the file at its next start.
    [ "$origin" = signed_in ] || minion stop
  fi

  # The key goes first, so that it is there when the minion's knock prompts the broker.
  : >"$work/minion-set-up"
  publish "$key_attribute" "$(cat "$pki/minion.pub")"
  minion start
  put salt/minion-id "$minion_id"
}

start_minion() { [ ! -e "$work/minion-set-up" ] || minion start; }

# --- The user's start-up script and container ------------------------------------------------

# The command of the script's #! line. Naming it lets the script run from a noexec mount.
interpreter_of() {
  first=$(trim "$1" | head -n 1)
  case $first in
    '#!'*) printf '%s\n' "${first#??}" | trim ;;
    *) command -v bash || echo sh ;;
  esac
}

run_script() {
  metadata bootstrap-script || return 0
  script=$work/startup-script
  if [ "$(head -c 3 "$work/body")" = "$BOM" ]; then start=4; else start=1; fi
  tail -c "+$start" "$work/body" >"$script"
  interpreter=$(interpreter_of "$script")
  if matches "$interpreter" '(.*[/ ])?[a-z]*sh( .*)?' && head -n 1 "$script" | grep -q "$CR\$"; then
    fail "the start-up script has CRLF line ends, which a shell misreads. Save it with LF"
  fi

  keys=$(fact project/attributes/ && echo && fact instance/attributes/)
  set --
  for name in $(printf '%s\n' "$keys" | sed -n 's/^bootstrap-env-\([A-Za-z0-9_-]*\)$/\1/p'); do
    matches "$name" '[A-Za-z_][A-Za-z0-9_]*' ||
      fail "bootstrap-env-$name can't name a variable. Use letters, digits and underscores"
    metadata "bootstrap-env-$name" || continue
    value=$(cat "$work/body" && echo .) # the dot guards line ends at the end of the value
    set -- "$@" "$name=${value%.}"
  done

  # As the kernel reads #!, whatever follows the program is one argument.
  program=${interpreter%%[[:space:]]*}
  argument=$(printf '%s' "${interpreter#"$program"}" | trim)
  command -v "$program" >/dev/null || fail "the start-up script needs $program, which is missing"
  env "$@" "$program" ${argument:+"$argument"} "$script" </dev/null ||
    fail "the start-up script exited with status $?. See journalctl -u google-startup-scripts"
}

# Seeing the same start twice tells a container that runs from one that keeps crashing.
await_container() {
  container=$(setting container-name)
  [ -n "$container" ] || return 0
  before='' looks=0
  while [ $((looks += 1)) -le 120 ]; do
    now=$(docker inspect --format '{{.State.Running}} {{.State.StartedAt}}' -- "$container" \
      2>/dev/null) || now=''
    case $now in true*) [ "$now" != "$before" ] || return 0 ;; esac
    before=$now
    sleep 5
  done
  fail "the container is not running after 10 minutes. See journalctl -u $container"
}

# --- The boot ---------------------------------------------------------------------------------

clear_stale_failure() {
  status=$(attribute bootstrap/status)
  case $status in
    ready) : >"$work/was-ready" ;;
    failed*) unpublish bootstrap/status ;;
  esac
}

# Run a step until its first error, and keep the boot's first failure. A step runs even after one
# has failed: trouble with a key must not keep the VM's own start-up script from running.
step() {
  printf '%s' "$1 stopped on an error. See journalctl -u google-startup-scripts" >"$work/why"
  (
    set -e
    "$@"
  )
  # shellcheck disable=SC2181 # testing the subshell itself would turn its `set -e` off
  [ $? -ne 0 ] || return 0
  why=$(cat "$work/why")
  log "failed: $why"
  : "${failure:=$why}"
}

boot() {
  step clear_stale_failure
  step set_up_minion
  minion_failure=$failure
  [ -z "$failure" ] || step publish bootstrap/status "failed: $failure"
  step run_script
  step start_minion
  [ -n "$failure" ] || step await_container
  [ -z "$minion_failure" ] || return 0

  # `ready` says that bootstrap finished once, so a later boot's trouble is published beside it.
  if [ ! -e "$work/was-ready" ]; then
    status=${failure:+failed: $failure}
    step publish bootstrap/status "${status:-ready}"
  elif [ -n "$failure" ]; then
    step publish bootstrap/error "$failure"
  else
    step unpublish bootstrap/error
  fi
}

main() {
  case $* in
    '' | --rotate) rotate=$* failure='' ;;
    *) log 'the only option is --rotate' && exit 2 ;;
  esac
  command -v curl >/dev/null || { log 'curl is missing. Add it to the image' && exit 1; }
  work=$(mktemp -d) || exit 1
  trap 'rm -rf "$work"' EXIT
  : >"$work/queries"
  if [ -n "$rotate" ]; then
    step set_up_minion
    step start_minion
    [ -n "$failure" ] || log 'published a new key. Approve it with: broker keys approve'
  else
    boot
  fi
  [ -z "$failure" ]
}

main "$@"

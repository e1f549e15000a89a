#!/bin/sh
# The bootstrap broker's guest script: a VM's `startup-script`, safe to run at every boot.
#
# It gives the Salt minion a key pair of its own and publishes the public half, runs your start-up
# script, and publishes `ready` or `failed: why`. With an option it does one job instead:
#   --publish    publish the key of a working minion, and change nothing
#   --rotate     replace the minion's key pair
#   --reset-id   give the minion the id that bootstrap-minion-id asks for
# Its parameters are the `bootstrap-*` metadata keys, listed in docs/guest-script.md.
set -u

SERVER="http://${GCE_METADATA_HOST:-metadata.google.internal}/computeMetadata/v1"
ROOT=${BOOTSTRAP_ROOT:-}
RUN=$ROOT/run/bootstrap-broker # not under /tmp, which start-up scripts like to empty
PORT=$ROOT/dev/ttyS3
BOM=$(printf '\357\273\277')
CR=$(printf '\r')

# In a subshell, so that a closed pipe ends only that.
log() { (printf 'bootstrap: %s\n' "$*" >&2) || true; }

# End the current step, leaving the reason for `step` to report.
fail() {
  printf '%s' "$*" >"$work/why"
  exit 1
}

trim() { sed -e "1s/^$BOM//" -e 's/^[[:space:]]*//' -e 's/[[:space:]]*$//' -e '/^$/d' "$@"; }

# matches TEXT PATTERN: all of the text, on one line.
matches() { [ -n "$1" ] && [ "$(printf '%s\n' "$1" | grep -Ex -m 1 -e "$2")" = "$1" ]; }

contents() { cat "$1" 2>/dev/null || true; }

# replace FILE COMMAND...: the command's output becomes the file, whole or not at all.
replace() {
  target=$1
  shift
  mkdir -p "${target%/*}"
  rm -f "$target.new"
  (umask 077 && set -C && "$@" >"$target.new")
  mv -f "$target.new" "$target"
}

# --- The metadata server ---------------------------------------------------------------------

# The seconds since the Nth last attribute query. A file keeps their times across subshells.
since_query() {
  at=$(tail -n "$1" "$work/queries" | awk -v n="$1" 'NR == 1 { at = $1 } NR == n { print at }')
  echo $(($(date +%s) - ${at:-0}))
}

# A VM gets 3 attribute queries a second and 10 a minute, and Google's agents need some of them.
# So this makes at most 2 a second, and a usual boot publishes its status with the sixth.
pace() {
  elapsed=$(since_query 10)
  [ "$elapsed" -gt 60 ] || sleep $((elapsed < 0 ? 61 : 61 - elapsed))
  [ "$(since_query 2)" -gt 1 ] || sleep 1
  date +%s >>"$work/queries"
}

# request PATH [CURL OPTION...]: the answer lands in $work/body. False on a 404.
request() {
  path=$1
  shift
  for pause in 0 1 2 4 8 16 30 30 30 30 30; do
    [ "$pause" -eq 0 ] || sleep "$pause"
    case $path in instance/guest-attributes/*) pace ;; esac
    : >"$work/body"
    code=$(curl -q --silent --noproxy '*' --max-time 10 --header 'Metadata-Flavor: Google' \
      --output "$work/body" --write-out '%{http_code}' "$@" "$SERVER/$path") || code=nothing
    case $code:$path in
      200:*) return 0 ;;
      404:*) return 1 ;;
      403:instance/guest-attributes/*)
        fail "the metadata server refused $path. Set enable-guest-attributes=TRUE on this VM"
        ;;
      429:* | 5??:* | nothing:*) ;;
      *) break ;;
    esac
  done
  fail "the metadata server answered $code for $path. Run the guest script again"
}

fact() {
  request "$1" || fail "the metadata server has no $1"
  cat "$work/body"
}

optional() { if request "$1"; then cat "$work/body"; fi; }

# metadata_of instance|project KEY. Most keys are absent, which one listing a run shows.
metadata_of() {
  if [ ! -e "$work/$1-keys" ]; then
    request "$1/attributes/" || : >"$work/body"
    mv "$work/body" "$work/$1-keys"
  fi
  grep -qxF "$2" "$work/$1-keys" && request "$1/attributes/$2"
}

metadata() { metadata_of instance "$1" || metadata_of project "$1"; }

setting() { if metadata "bootstrap-$1"; then trim "$work/body"; fi; }

attribute() { optional "instance/guest-attributes/$1"; }

put() {
  printf '%s' "$2" >"$work/value"
  request "instance/guest-attributes/$1" --request PUT --data-binary "@$work/value" ||
    fail "the metadata server does not take the attribute $1"
}

# A busy server may acknowledge a write and drop it, so read it back.
publish() {
  for _ in 1 2 3; do
    put "$1" "$2"
    signal_change
    stored=$(attribute "$1")
    [ "$stored" != "$2" ] || return 0
  done
  fail "$1 does not read back as written. Something else on this VM may be writing it"
}

unpublish() { if request "instance/guest-attributes/$1" --request DELETE; then signal_change; fi; }

# --- Serial port 4, which only root can write to ---------------------------------------------

# The first line end closes whatever was left unfinished on the port.
send() { [ -c "$PORT" ] && printf '\n%s\n' "$1" | timeout 5 tee "$PORT" >/dev/null 2>&1; }

signal_change() { send bootstrap-changed || true; }

# A source can demand proof unseen by the VM, so the line goes out wherever there is a port.
send_proof() {
  proof=$(! metadata_of instance bootstrap-proof || trim "$work/body")
  case $proof in
    '') send "$1" || true ;;
    serial)
      send "$1" ||
        fail "bootstrap-proof=serial demands proof, but /dev/ttyS3 can't be written. If this" \
          "machine has no serial port 4, remove bootstrap-proof from its metadata" \
          "(proof = false in the guest module)"
      ;;
    *) fail "bootstrap-proof must be serial, or left out" ;;
  esac
}

# vouch KIND VALUE. The checksum tells a whole line from one that was cut or garbled.
vouch() {
  line="bootstrap-proof:1 $1 $(fact instance/id) $2"
  send_proof "$line $(printf '%s' "$line" | sha256sum | cut -c 1-8)"
}

# --- SSH host keys ---------------------------------------------------------------------------

# TYPE:BASE64, once for each type. Container-Optimized OS keeps them in the second folder.
host_keys() {
  for folder in etc/ssh mnt/stateful_partition/etc/ssh; do
    for key in "$ROOT/$folder"/ssh_host_*_key; do
      [ ! -s "$key" ] || contents "$key.pub" | trim | awk '{ print $1 ":" $2 }'
    done
  done | grep -Ex '[a-z0-9-]+:[A-Za-z0-9+/=]+' | sort -u -t : -k 1,1
}

vouch_for_host_keys() {
  keys=$(host_keys | tr '\n' ,)
  keys=${keys%,}
  vouch host-keys "${keys:--}"
}

# Google's agent has usually published them, and one query shows which are missing or stale.
publish_host_keys() {
  vouch_for_host_keys
  keys=$(host_keys)
  [ -n "$keys" ] || return 0
  published=$(attribute 'hostkeys/?recursive=true')
  for key in $keys; do
    case $published in *"\"${key#*:}\""*) ;; *) put "hostkeys/${key%:*}" "${key#*:}" ;; esac
  done
  for kind in $(printf '%s' "$published" | grep -Eo '"(ssh|ecdsa)-[a-z0-9-]+"' | tr -d '"'); do
    case $keys in *"$kind":*) ;; *) unpublish "hostkeys/$kind" ;; esac
  done
}

# --- The minion's service --------------------------------------------------------------------

# Before the start-up script has installed Salt, there is no service to act on.
has_service() { systemctl cat salt-minion >/dev/null 2>&1; }

in_service() { grep -qs '/salt-minion\.service' "$ROOT/proc/$1/cgroup"; }

# A minion can ignore SIGTERM for minutes, and leave a child that the next minion takes for a
# rival. Other processes of the service, such as those that a state started, are left alone.
stop_minion() {
  has_service || return 0
  timeout 3 systemctl stop salt-minion || true
  # shellcheck disable=SC2013 # these paths hold no blanks
  for file in $(grep -ls /salt-minion "$ROOT"/proc/[0-9]*/cmdline); do
    pid=$(basename "${file%/*}")
    if in_service "$pid"; then kill -KILL "$pid" 2>/dev/null || true; fi
  done
  systemctl stop salt-minion || fail "salt-minion would not stop. See journalctl -u salt-minion"
  rm -f "$pidfile"
}

start_minion() {
  has_service || return 0
  systemctl is-active --quiet salt-minion || stop_minion
  systemctl start salt-minion || fail "salt-minion would not start. See journalctl -u salt-minion"
}

# A Salt job runs inside the minion's service, and would be stopped along with it.
leave_service() {
  busctl call org.freedesktop.systemd1 /org/freedesktop/systemd1 org.freedesktop.systemd1.Manager \
    StartTransientUnit 'ssa(sv)a(sa(sv))' "bootstrap-$$.scope" fail 1 PIDs au 1 $$ 0 >/dev/null &&
    for _ in 1 2 3 4 5; do
      in_service $$ || return 0
      sleep 1
    done
  fail "could not leave the minion's service. Run the guest script with systemd-run"
}

# The first error in Salt's log. Only that line: the following ones can quote its settings.
first_error() { sed -nE 's/^\[(ERROR|CRITICAL) *\] *//p' | head -n 1 | cut -c 1-300; }

# Salt saves its schedule each time that it has connected to a master.
is_connected() { [ -e "$pidfile" ] && [ -e "$schedule" ] && ! [ "$pidfile" -nt "$schedule" ]; }

minion_log() { journalctl --quiet --output cat "_SYSTEMD_INVOCATION_ID=${invocation#*=}"; }

# An orderly restart, as by a state, doesn't count. One by systemd's Restart= does.
has_exited() {
  systemctl show --property SubState salt-minion | grep -qE '=(dead|failed|auto-restart)' ||
    [ "$(systemctl show --property NRestarts salt-minion)" != "$restarts" ]
}

# What a minion logs when it stays up but can never sign in.
HOPELESS='did not (authenticate|validate)|bad (enc|sig) algo|Unexpected error while connecting'

# Salt tells systemd that it has started before it reads its settings, so watch it for a while.
# One that is still waiting at the end has not failed: its key may be approved later.
watch_minion() {
  restarts=$(systemctl show --property NRestarts salt-minion)
  invocation=$(systemctl show --property InvocationID salt-minion)
  looks=0 since_loaded=0
  while [ $((looks += 1)) -le 60 ] && [ "$since_loaded" -lt 10 ]; do
    [ ! -e "$pidfile" ] || since_loaded=$((since_loaded + 1))
    if has_exited; then
      check_master_key
      error=$(minion_log | first_error)
      fail "salt-minion stopped right after it started${error:+: $error}." \
        "See journalctl -u salt-minion"
    fi
    ! is_connected || return 0
    error=$(minion_log | grep -E "$HOPELESS" | first_error)
    [ -z "$error" ] || fail "salt-minion can't sign in: $error See journalctl -u salt-minion"
    sleep 1
  done
  require_setting master "$masters"
}

# --- The minion's settings -------------------------------------------------------------------

# Only Salt knows how its files, their includes and its build's defaults add up.
ask_salt() {
  [ -z "$ROOT" ] && [ ! -s "$work/settings" ] && command -v salt-call >/dev/null || return 0
  salt-call --config-dir "$salt" --local --skip-grains --log-file-level quiet \
    --out yaml --out-indent 2 config.items </dev/null >"$work/answer" 2>"$work/errors" ||
    fail "Salt can't load its settings: $(first_error <"$work/errors")." \
      "Try salt-call --local test.ping"
  mv "$work/answer" "$work/settings"
}

forget_settings() { rm -f "$work/settings"; }

# A setting of the minion, with a list's items one a line. Without Salt to ask, the last file wins.
minion_setting() {
  if [ -s "$work/settings" ]; then
    awk -v key="$1:" '/^  [^ -]/ { on = $1 == key } on { sub(/^ *[^ ]+/, ""); print }' \
      "$work/settings"
  else
    for file in "$salt/minion" "$salt"/minion.d/*.conf; do
      contents "$file" | sed -n -e "1s/^$BOM//" -e "s/^$1 *://p" | awk 1
    done | tail -n 1 | sed 's/[[:space:]]#.*//'
  fi | tr -d "\"'" | trim
}

require_setting() {
  actual=$(minion_setting "$1")
  [ "$actual" != "$2" ] || return 0
  files=$(grep -rlsE "^($1|default_include) *:" "$salt" | grep -v /zz-bootstrap | xargs)
  fail "Salt uses $1 '$(printf '%s' "$actual" | xargs)', not '$(printf '%s' "$2" | xargs)'." \
    "Remove the setting from ${files:-the file that the settings include}"
}

on_cos() { grep -qsx 'ID=cos' "$ROOT/etc/os-release"; }

find_salt() {
  salt=$(systemctl cat salt-minion 2>/dev/null |
    sed -nE 's/^ExecStart=.* (-c|--config-dir)[ =]([^ ]+).*/\2/p' | tail -n 1)
  # Container-Optimized OS rebuilds /etc at every boot.
  if on_cos; then salt=/var/lib/google/salt; fi
  salt=$ROOT${salt:-/etc/salt}
  ask_salt
  pki=$(minion_setting pki_dir)
  case $pki in
    '') pki=$salt/pki/minion ;;
    "$ROOT"/*) ;;
    *) pki=$ROOT/$pki ;;
  esac
  pidfile=$(minion_setting pidfile)
  pidfile=$ROOT${pidfile:-/var/run/salt-minion.pid}
  stamp=$pki/bootstrap.stamp
  schedule=$salt/minion.d/_schedule.conf
  drop_in=$salt/minion.d/zz-bootstrap
}

read_key_settings() {
  command -v openssl >/dev/null || fail "openssl is missing. Add it to the image"
  key_attribute=$(setting key-attribute)
  matches "${key_attribute:=salt/minion-pub}" '[A-Za-z0-9_-]+/[A-Za-z0-9_-]+' ||
    fail "bootstrap-key-attribute must be NAMESPACE/KEY, such as salt/minion-pub"
  instance_id=$(fact instance/id)
}

read_settings() {
  masters=$(setting salt-master)
  [ -n "$masters" ] ||
    fail "there is no key to rotate or id to reset, since bootstrap-salt-master is not set"
  masters=$(printf '%s' "$masters" | tr -s ',[:space:]' '\n' | trim)
  matches "$(printf '%s' "$masters" | tr '\n' ' ')" '[][A-Za-z0-9._: -]+' ||
    fail "bootstrap-salt-master must be host names or addresses, with commas between them"
  finger=$(setting salt-master-finger)
  finger=$(printf '%s' "$finger" | tr 'A-F' 'a-f')
  [ -z "$finger" ] || matches "$finger" '([0-9a-f]{2}:){31}[0-9a-f]{2}' ||
    fail "bootstrap-salt-master-finger must be 32 pairs of hex digits, joined by colons"
  highstate=$(setting salt-highstate)
  case $(printf '%s' "$highstate" | tr '[:upper:]' '[:lower:]') in
    true) ;;
    false | '') highstate='' ;;
    *) fail "bootstrap-salt-highstate must be true or false" ;;
  esac
  template=$(setting minion-id)
  [ -n "$template" ] || template='{name}.{zone}.c.{project}.internal'
  read_key_settings
}

# The fingerprint, by the given hash, of the master's key that the minion remembers.
master_finger() {
  trim "$pki/minion_master.pub" | grep -v '^-----' | openssl dgst "-$1" -c | sed 's/.* //'
}

remembers_another_master() {
  [ -n "$finger" ] && [ -f "$pki/minion_master.pub" ] && [ "$(master_finger sha256)" != "$finger" ]
}

check_master_key() {
  ! remembers_another_master ||
    fail "bootstrap-salt-master-finger is not that of the master which this minion knows." \
      "Correct it or, if the master has a new key, delete $pki/minion_master.pub"
}

minion_config() {
  echo "# The guest script rewrites this at every boot, from the VM's bootstrap-* metadata."
  echo "id: '$minion_id'"
  echo "append_domain: ''"
  if matches "$masters" '.*'; then
    echo "master: '$masters'"
  else
    echo 'master:'
    printf '%s\n' "$masters" | sed "s/.*/  - '&'/"
  fi
  # Salt checks the fingerprint by its own hash_type, so the two are set together. Ours is SHA-256,
  # and another can be worked out only from the master's key.
  if [ -n "$finger" ] && [ -f "$pki/minion_master.pub" ]; then
    hash=$(minion_setting hash_type)
    echo "hash_type: ${hash:=sha256}"
    echo "master_finger: '$(master_finger "$hash")'"
  elif [ -n "$finger" ]; then
    echo 'hash_type: sha256'
    echo "master_finger: '$finger'"
  fi
  echo 'rejected_retry: True'
  # Salt doubles the wait while it is below the maximum: 0.5, 1, 2, 4, then 8 s for good.
  echo 'acceptance_wait_time: 0.5'
  echo 'acceptance_wait_time_max: 5'
}

# write_config FILE TEXT, where no text means no file. It notes a change in $changed.
write_config() {
  [ "$(contents "$1")" != "$2" ] || return 0
  changed=yes
  [ -n "$2" ] || { rm -f "$1" && return; }
  replace "$1" printf '%s\n' "$2"
  chmod 644 "$1"
}

configure_highstate() { write_config "$drop_in-highstate.conf" "${1:+startup_states: highstate}"; }

# --- The key pair and the id -----------------------------------------------------------------

# The VM's creation time, from its identity token. Empty for a VM without a service account.
creation_time() {
  (request 'instance/service-accounts/default/identity?audience=bootstrap&format=full') || return 0
  claims=$(cut -d . -f 2 "$work/body" | tr '_-' '/+')
  while [ $((${#claims} % 4)) -ne 0 ]; do claims=$claims=; done
  printf '%s' "$claims" | openssl base64 -d -A |
    sed -n 's/.*"instance_creation_timestamp": *\([0-9]*\).*/\1/p'
}

predates_vm() { [ "$(date -r "$1" +%s)" -lt "$created" ]; }

vm_is_new() { [ -n "$created" ] && [ $(($(date +%s) - created)) -lt 3600 ]; }

# Salt saves the master's key at the first sign-in, but an image or a provisioning tool can bring
# that too. On a new VM, also look for the schedule that a minion saves once it has connected.
has_signed_in() {
  [ -f "$pki/minion_master.pub" ] || return 1
  created=$(creation_time)
  ! vm_is_new || { [ -f "$schedule" ] && ! predates_vm "$schedule"; }
}

stamped() { sed -n "s/^$1=//p" "$stamp"; }

# Whose pair is on the disk: stamped, signed_in or unused (all this VM's), foreign or unknown.
origin_of_pair() {
  if [ -s "$stamp" ]; then
    if [ "$(stamped instance_id)" = "$instance_id" ]; then echo stamped; else echo foreign; fi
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

id_from_template() {
  name=$(fact instance/name)
  zone=$(fact instance/zone)
  project=$(fact project/project-id)
  case $project in *:*) project=${project#*:}.${project%%:*} ;; esac
  host=''
  case $template in *'{hostname}'*) host=$(fact instance/hostname | tr '[:upper:]' '[:lower:]') ;; esac
  # As in the broker, only a custom hostname counts, and only a safe one.
  case $host in '' | *.c.*.internal | *.c.*.internal. | [!a-z0-9]* | *[!a-z0-9._-]*)
    host="$name.${zone##*/}.c.$project.internal" ;;
  esac
  printf '%s\n' "$template" | sed -e "s/{hostname}/$host/g" -e "s/{name}/$name/g" -e "s/{zone}/${zone##*/}/g" \
    -e "s/{project}/$project/g" -e "s/{instance_id}/$instance_id/g"
}

present_id() {
  id=$(minion_setting id)
  [ -n "$id" ] || id=$(contents "$salt/minion_id" | trim)
  [ -n "$id" ] || fail "this minion has signed in under an unknown id. Set id: in $salt/minion"
  printf '%s\n' "$id"
}

# A minion keeps the id under which it has signed in. Until then, a new template corrects it.
choose_id() {
  if [ "$option" = --reset-id ]; then
    id_from_template
  elif [ "$origin" = signed_in ]; then
    present_id
  elif [ "$origin" != stamped ]; then
    id_from_template
  elif [ "$(stamped template)" = "$template" ] || has_signed_in; then
    stamped minion_id
  else
    id_from_template
  fi
}

new_private_key() {
  bits=$(minion_setting keysize)
  [ "${bits:-0}" -gt 2048 ] || bits=2048
  openssl genpkey -algorithm RSA -pkeyopt "rsa_keygen_bits:$bits" 2>/dev/null
}

make_pair() {
  log "making a key pair for $minion_id"
  stop_minion
  rm -f "$pki/minion.pem" "$pki/minion.pub"
  if remembers_another_master; then rm -f "$pki/minion_master.pub"; fi
  replace "$pki/minion.pem" new_private_key
}

has_public_key() { grep -qs 'PUBLIC KEY-----' "$pki/minion.pub"; }

# Salt compares keys as text, so a public half that fits is never written again.
complete_pair() {
  derived=$(openssl pkey -in "$pki/minion.pem" -passin pass: -pubout 2>/dev/null) || true
  stored=$(openssl pkey -in "$pki/minion.pub" -pubin 2>/dev/null) || stored=$derived
  if [ "$stored" != "$derived" ] || ! has_public_key; then
    [ -n "$derived" ] ||
      fail "$pki/minion.pem is damaged. Run the guest script with --rotate, then run it again"
    replace "$pki/minion.pub" printf '%s\n' "$derived"
  fi
  user=$(minion_setting user)
  [ "${user:-root}" = root ] || chown -h "$user" "$pki" "$pki"/minion.p* 2>/dev/null || true
}

# The start-up script may have replaced the pair, or installed a Salt that keeps keys elsewhere.
# The published pair must be the one in use, so it is put back from a copy in memory.
restore_pair() {
  for half in minion.pem minion.pub bootstrap.stamp; do
    [ "$(contents "$pki/$half")" != "$(cat "$RUN/$half")" ] || continue
    stop_minion
    replace "$pki/$half" cat "$RUN/$half"
  done
}

# Everything that can be refused is checked before anything on the disk changes. $changed tells
# whether the minion's settings did.
configure_minion() {
  origin=$(origin_of_pair)
  [ "$origin" != unknown ] || [ "$option" = --rotate ] ||
    fail "the key pair in $pki may have come from an image: it is older than this VM, or the VM" \
      "has no service account to tell its age. Run the guest script with --rotate for a new" \
      "pair, then run it again"
  minion_id=$(choose_id)
  matches "$minion_id" '[A-Za-z0-9][A-Za-z0-9._-]{0,252}' ||
    fail "'$minion_id' can't be a minion id. Use letters, digits, dots, dashes and underscores," \
      "and in bootstrap-minion-id also {name}, {zone}, {project}, {instance_id} and {hostname}"

  changed=''
  if [ "$origin" = foreign ] || [ "$option" = --rotate ] || [ ! -s "$pki/minion.pem" ]; then
    make_pair
  else
    check_master_key
  fi
  complete_pair
  replace "$stamp" printf 'instance_id=%s\nminion_id=%s\ntemplate=%s\n' \
    "$instance_id" "$minion_id" "$template"
  for file in minion.pem minion.pub bootstrap.stamp; do replace "$RUN/$file" cat "$pki/$file"; done

  # Salt joins the lists in minion.d. A file that is read just before ours ends any other list.
  write_config "$drop_in-masters.conf" "$(matches "$masters" '.*' || echo "master: ''")"
  # This keeps the id even if a state empties minion.d.
  write_config "$salt/minion_id" "$minion_id"
  if [ -z "$highstate" ] || on_cos; then
    configure_highstate "$highstate"
  elif [ "$origin" != stamped ]; then
    configure_highstate '' # until the start-up script has ended
  fi
  # This goes last, since the module's container starts once it exists.
  write_config "$drop_in.conf" "$(minion_config)"
  [ -z "$changed" ] || forget_settings
}

# The proof goes before the key, so that the broker never sees the key without it.
publish_key() {
  public_key=$(cat "$pki/minion.pub")
  vouch minion-key "$(printf '%s' "$public_key" | openssl base64 -A)"
  publish "$key_attribute" "$public_key"
}

# Before the start-up script, so that the key is approved while that runs.
set_up_minion() {
  masters=$(setting salt-master)
  [ -n "$masters$option" ] || return 0
  read_settings
  find_salt
  configure_minion
  # What made the last run fail may have been fixed in files that the running minion hasn't read.
  if rm "$RUN/minion-failed" 2>/dev/null; then changed=yes; fi
  # A minion that already works keeps running, and reads the files at its next start.
  [ -z "$changed" ] || [ "$origin$option" = signed_in ] || stop_minion
  : >"$work/minion-set-up"
  # The key is there before the minion's first sign-in, which prompts the broker to read it.
  publish_key
  # A highstate must not run beside the start-up script.
  [ -n "$highstate" ] || start_minion
  put salt/minion-id "$minion_id"
}

# After the start-up script, which may have installed Salt or changed its files.
finish_minion() {
  [ -e "$work/minion-set-up" ] || return 0
  option='' # its job is done
  read_settings
  find_salt
  restore_pair
  # A minion that has joined may be in the middle of the very state that changed the files.
  joined_as=$(! is_connected || minion_setting id)
  configure_minion
  [ -z "$changed" ] || [ "$joined_as" = "$minion_id" ] || stop_minion
  changed=''
  configure_highstate "$highstate"
  [ -z "$changed" ] || { forget_settings && stop_minion; }
  find_salt
  start_minion

  if ! has_service; then
    container=$(setting container-name)
    [ -n "$container" ] || on_cos ||
      fail "Salt is not installed: there is no service salt-minion. Add it to the image, or" \
        "install it in the start-up script"
  elif [ -s "$work/settings" ]; then
    check_minion
  fi
}

check_minion() {
  require_setting id "$minion_id"
  [ -z "$highstate" ] || require_setting startup_states highstate
  [ -z "$finger" ] || require_setting hash_type "$(sed -n 's/^hash_type: //p' "$drop_in.conf")"
  [ "$(minion_setting master_type)" != disable ] || require_setting master_type str
  watch_minion
}

publish_working_key() {
  read_key_settings
  find_salt
  if [ ! -s "$pki/minion_master.pub" ] || ! has_public_key; then
    fail "there is no minion here that has signed in. Run the guest script without --publish"
  fi
  [ ! -s "$stamp" ] || [ "$(stamped instance_id)" = "$instance_id" ] ||
    fail "the key pair in $pki is another VM's. Run the guest script without --publish"
  minion_id=$(present_id)
  put salt/minion-id "$minion_id"
  publish_key
  log "published the key of $minion_id"
}

# --- Start-up scripts and the container ------------------------------------------------------

# The command of the script's #! line. Naming it lets the script run from a noexec mount.
interpreter_of() {
  first=$(trim "$1" | head -n 1)
  case $first in
    '#!'*) printf '%s\n' "${first#??}" | trim ;;
    *) command -v bash || echo sh ;;
  esac
}

# Google's runner stops reading at a line over 64 KiB, which kills whoever writes next.
break_long_lines() {
  if command -v stdbuf >/dev/null; then stdbuf -oL fold -bw 8000; else fold -bw 8000; fi
}

# run_script DESCRIPTION [NAME=VALUE...] runs the text in $work/download.
run_script() {
  what=$1 script=$work/startup-script
  shift
  if [ "$(head -c 3 "$work/download")" = "$BOM" ]; then start=4; else start=1; fi
  tail -c "+$start" "$work/download" >"$script"
  interpreter=$(interpreter_of "$script")
  if matches "$interpreter" '(.*[/ ])?[a-z]*sh( .*)?' && head -n 1 "$script" | grep -q "$CR\$"; then
    fail "$what has CRLF line ends, which a shell misreads. Save it with LF"
  fi
  # As the kernel reads #!, whatever follows the program is one argument.
  program=${interpreter%%[[:space:]]*}
  argument=$(printf '%s' "${interpreter#"$program"}" | trim)
  command -v "$program" >/dev/null || fail "$what needs $program, which is missing"

  forget_settings
  # Not a pipeline, which would wait for any daemon that the script leaves behind.
  rm -f "$work/output"
  mkfifo "$work/output"
  break_long_lines <"$work/output" &
  # In a session of its own, the script's `kill 0` can't reach us.
  setsid env BOOTSTRAP_RUNNING=yes "$@" "$program" ${argument:+"$argument"} "$script" \
    </dev/null >"$work/output" 2>&1 ||
    fail "$what exited with status $?. See journalctl -u google-startup-scripts"
}

run_own_script() {
  metadata bootstrap-script || return 0
  mv "$work/body" "$work/download"
  keys=$(optional project/attributes/ && echo && optional instance/attributes/)
  set --
  for name in $(printf '%s\n' "$keys" | sed -n 's/^bootstrap-env-\([A-Za-z0-9_-]*\)$/\1/p'); do
    matches "$name" '[A-Za-z_][A-Za-z0-9_]*' ||
      fail "bootstrap-env-$name can't name a variable. Use letters, digits and underscores"
    metadata "bootstrap-env-$name" || continue
    value=$(cat "$work/body" && echo .) # the dot guards line ends at the end of the value
    set -- "$@" "$name=${value%.}"
  done
  run_script 'the start-up script' "$@"
}

# Cloud Storage, and no other host, is given the token of the VM's service account.
download() {
  storage=https://storage.googleapis.com/
  url=$(printf '%s\n' "$1" | sed -E \
    -e "s#^(gs://|https?://storage\.(cloud\.google|googleapis)\.com/)#$storage#" \
    -e "s#^https?://([a-z0-9._-]+)\.storage\.googleapis\.com/#$storage\1/#")
  case $url in
    "$storage"*)
      optional instance/service-accounts/default/token |
        sed -n 's/.*"access_token": *"\([^"]*\)".*/header = "Authorization: Bearer \1"/p'
      ;;
  esac | curl -q --config - --fail --silent --show-error --location --retry 5 --max-time 300 \
    --output "$work/download" --url "$url" ||
    fail "the project's startup-script-url can't be downloaded." \
      "See journalctl -u google-startup-scripts"
}

# Compute Engine skips the project's start-up scripts on a VM that has one. If this script is the
# only one that the VM has, they would have run without it, so run them.
run_project_scripts() {
  metadata_of instance startup-script || metadata_of instance startup-script-url || return 0
  for key in startup-script startup-script-url; do
    metadata_of project "$key" || continue
    mv "$work/body" "$work/download"
    if metadata_of instance bootstrap-script; then
      log "the project's $key is skipped, since this VM has a bootstrap-script of its own"
      continue
    fi
    [ "$key" = startup-script ] || download "$(trim "$work/download")"
    head -n 2 "$work/download" | grep -q "^# The bootstrap broker's guest script" ||
      run_script "the project's $key"
  done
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
  case $1 in *_minion) minion_failed=yes && : >"$RUN/minion-failed" ;; esac
}

clear_stale_failure() {
  status=$(attribute bootstrap/status)
  case $status in
    ready) : >"$work/was-ready" ;;
    failed*) unpublish bootstrap/status && unpublish bootstrap/error ;;
  esac
}

# In turn: logind waits for programs that delay it, systemd stops its units, and then hands over.
is_shutting_down() {
  [ -z "$ROOT" ] || return 1
  busctl get-property org.freedesktop.login1 /org/freedesktop/login1 \
    org.freedesktop.login1.Manager PreparingForShutdown | grep -q true ||
    [ "$(systemctl is-system-running)" = stopping ] ||
    grep -q systemd-shutdow /proc/1/comm
}

report() {
  # A start-up script may reboot the VM in mid-work. The next boot reports how that ends.
  [ -z "$failure" ] || ! is_shutting_down 2>/dev/null || return 0
  # `ready` says that bootstrap finished once, so a later boot's trouble is published beside it.
  if [ ! -e "$work/was-ready" ] || [ -n "$minion_failed" ]; then
    status=${failure:+failed: $failure}
    step publish bootstrap/status "${status:-ready}"
  elif [ -n "$failure" ]; then
    step publish bootstrap/error "$failure"
  else
    step unpublish bootstrap/error
  fi
}

boot() {
  trap ': "${failure:=the guest script was stopped by a signal. Run it again}"; report; exit 1' \
    HUP INT TERM
  trap : PIPE # Google's runner may have gone, and the status is still to be published
  step clear_stale_failure
  step set_up_minion
  reported=$minion_failed
  [ -z "$reported" ] || report
  step vouch_for_host_keys
  step run_project_scripts
  step run_own_script
  step finish_minion
  [ -n "$failure" ] || step await_container
  step publish_host_keys
  [ -n "$reported" ] || report
}

# A minion that works must not lose its key or its id unless the new one can be published.
check_publishing() {
  read_settings
  send_proof ''
  attribute bootstrap/status >/dev/null
}

change_minion() {
  step set_up_minion
  step finish_minion
  [ -n "$failure" ] || log "published the key. If the broker holds it: broker keys approve"
}

# The master takes a job's result only under the minion's present key and id, so a Salt job ends
# first. Nobody is left to hear of a failure after that, so it goes into the status.
change_minion_after_job() {
  trap - EXIT
  (
    exec </dev/null >/dev/null 2>&1 # the job lasts until its output is closed
    {
      sleep 2
      change_minion
      [ -z "$failure" ] || report
      rm -rf "$work"
    } 2>&1 | systemd-cat --identifier bootstrap
  ) &
}

main() {
  option=$* failure='' minion_failed='' in_job=''
  case $option in
    '') [ -z "${BOOTSTRAP_RUNNING:-}" ] || { log 'already running' && exit 0; } ;;
    --publish | --rotate | --reset-id) ;;
    *) log 'give no option, or one of --publish, --rotate and --reset-id' && exit 2 ;;
  esac
  command -v curl >/dev/null || { log 'curl is missing. Add it to the image' && exit 1; }
  work=$(umask 077 && mkdir -p "$RUN" && mktemp -d "$RUN/XXXXXX") ||
    { log 'run as root' && exit 1; }
  trap 'rm -rf "$work"' EXIT
  : >"$work/queries"
  if [ "$option" != --publish ] && in_service $$; then in_job=yes && step leave_service; fi
  [ -z "$failure" ] || exit 1

  case $option in
    '') boot ;;
    --publish) step publish_working_key ;;
    *)
      step check_publishing
      [ -z "$failure" ] || exit 1
      if [ -n "$in_job" ]; then
        change_minion_after_job
        log "the minion restarts in two seconds. See journalctl -t bootstrap"
      else
        change_minion
      fi
      ;;
  esac
  [ -z "$failure" ]
}

main "$@"

#!/bin/sh
# Installs or upgrades the broker from this clone, to run under systemd. See docs/deployment.md.
set -eu
cd "$(dirname "$0")/.."
umask 022

fail() {
  echo "$1" >&2
  exit 1
}
[ "$(id -u)" = 0 ] || fail "Run this as root."
# Not the first on root's PATH, which may lie in a home folder that the service can't read.
version=$(cat .python-version)
python=${PYTHON:-$(PATH=/usr/local/bin:/usr/bin && command -v "python$version" || :)}
is_new_enough() {
  "$1" -c "import ensurepip, sys; sys.exit(sys.version_info < (${version%.*}, ${version#*.}))" 2>/dev/null
}
is_new_enough "$python" ||
  fail "The broker needs Python $version, with venv. Install it, or give its path in PYTHON."

id broker >/dev/null 2>&1 ||
  useradd --system --user-group --home-dir /var/lib/broker --shell /usr/sbin/nologin broker
mkdir -p /etc/broker
install -d -m 0700 -o broker -g broker /var/lib/broker /var/backups/broker
install -m 0644 deploy/*.service deploy/*.timer /etc/systemd/system/
systemctl daemon-reload

# With the old release, since the new one may migrate the database.
if systemctl --quiet is-active broker; then
  systemctl start broker-backup
fi

if ! [ -e /opt/broker/bin/pip ] || ! is_new_enough /opt/broker/bin/python; then
  "$python" -m venv --clear /opt/broker
fi
/opt/broker/bin/pip install --quiet --constraint constraints.txt .
ln -sf /opt/broker/bin/broker /usr/local/bin/broker
systemctl try-restart broker
echo "Installed $(/opt/broker/bin/broker --version)."

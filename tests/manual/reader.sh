# shellcheck shell=bash
# What a reader does without being told. test_manual.py puts this before each page's commands.
set -Eeuo pipefail
# The status of `export NAME=$(command)` hides the command's, so failures are also written down.
trap 'echo "$BLOCK: status $? from: $BASH_COMMAND" >>"$HOME/failures"' ERR
BLOCK="the page's setup"
declare -A brokers=()
read -ra cpus <<<"$ALLOWED_CPUS"

# Starts a broker as if in a terminal of its own. Any host but "here" has its own address and data directory, and one
# core, on each of the CPUs in turn.
launch() {
  local host=$1 own=()
  shift
  if [ "$host" != here ]; then
    own=("GEMINGA_DATA_DIR=$host-data" "GEMINGA_BIND=$(getent hosts "$host" | cut -d' ' -f1)")
    own+=("GEMINGA_CORES=${cpus[${#brokers[@]} % ${#cpus[@]}]}")
  fi
  : >"$HOME/$host.log"
  setsid env "${own[@]}" geminga serve "${@//THIS-HOST/$host}" >>"$HOME/$host.log" 2>&1 &
  brokers[$host]=$!
}

await_brokers() {
  local host
  for host in "$@"; do
    until grep -q '^Geminga .* is serving' "$HOME/$host.log"; do
      [ -e "/proc/${brokers[$host]}" ] || return 1
      sleep 0.02
    done
  done
}

serve_at() {
  launch "$@"
  await_brokers "$1"
}

# Stops every broker, each of which must exit cleanly.
stop_brokers() {
  local pid
  for pid in "${brokers[@]}"; do kill "$pid"; done
  for pid in "${brokers[@]}"; do wait "$pid"; done
  brokers=()
}

kill_broker() {
  kill -KILL "${brokers[$1]}"
  await_exit "$1" || [ $? -eq 137 ]
}

await_exit() {
  local pid=${brokers[$1]}
  unset "brokers[$1]"
  wait "$pid"
}

# Waits until the output of `cluster status` matches a regular expression.
await_status() {
  until [[ $(command geminga cluster status || true) =~ $1 ]]; do sleep 0.2; done
}

# Repeats a command for as long as it exits with 3, which means that a broker was out of reach.
until_reachable() {
  until "$@"; do [ $? -eq 3 ] || return 1; done
}

# The founders get their numbers in no fixed order.
host_of_broker() {
  command geminga cluster status | sed -n "s/^$1  *\([a-z]*\):.*/\1/p"
}

aim_at_broker() {
  GEMINGA_ADMIN_URL=http://$(host_of_broker "$1"):8080
  export GEMINGA_ADMIN_URL
}

geminga() {
  local host
  case " $* " in
  " serve "*THIS-HOST*)
    stop_brokers
    for host in one two three; do launch "$host" "${@:2}"; done
    await_brokers one two three
    ;;
  " serve "*)
    stop_brokers
    serve_at here "${@:2}"
    ;;
  " consume "*--count* | " consume "*--until* | " consume "*--idle-timeout*) command geminga "$@" ;;
  # The reader would press Ctrl-C.
  " consume "*) command geminga "$@" --idle-timeout 200ms ;;
  # Their figures are not checked, so they need not take their usual 10 s.
  " bench "* | " tune "*) command geminga "$@" --duration 1s ;;
  *) command geminga "$@" ;;
  esac
}

# An error status from the broker is a failure too.
curl() {
  command curl --fail --silent --show-error "$@"
}

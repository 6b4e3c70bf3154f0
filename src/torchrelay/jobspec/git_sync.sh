# Fetches one revision, taking the variables of git-sync v3. They are only ever data here, never code.
set -eu
unset GIT_DIR GIT_WORK_TREE GIT_INDEX_FILE
export GIT_TERMINAL_PROMPT=0
target=$GIT_SYNC_ROOT/$GIT_SYNC_DEST
revision=${GIT_SYNC_PINNED:-${GIT_SYNC_REV:-HEAD}}
depth=${GIT_SYNC_DEPTH:-0}

if [ "${GIT_SYNC_SSH:-}" = true ]; then
  export GIT_SSH_KEY_FILE="${GIT_SSH_KEY_FILE:-/etc/git-secret/ssh}"
  export GIT_SSH_KNOWN_HOSTS_FILE="${GIT_SSH_KNOWN_HOSTS_FILE:-/etc/git-secret/known_hosts}"
  hosts='-o StrictHostKeyChecking=yes -o UserKnownHostsFile="$GIT_SSH_KNOWN_HOSTS_FILE"'
  [ "${GIT_KNOWN_HOSTS:-}" != false ] || hosts='-o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null'
  export GIT_SSH_COMMAND="ssh -i \"\$GIT_SSH_KEY_FILE\" $hosts"
fi

set -- git -c protocol.ext.allow=never -c advice.detachedHead=false
if [ -n "${GIT_SYNC_USERNAME:-}" ]; then
  # From the environment, so that the password is in no command line and no file.
  answer='!f() { printf "username=%s\npassword=%s\n" "$GIT_SYNC_USERNAME" "${GIT_SYNC_PASSWORD:-}"; }; f'
  case $GIT_SYNC_REPO in
    http://* | https://*)
      host=${GIT_SYNC_REPO#*://}
      host=${host%%/*}
      # For this host only: a submodule may live elsewhere.
      set -- "$@" -c credential.helper= -c "credential.${GIT_SYNC_REPO%%://*}://${host##*@}.helper=$answer" ;;
  esac
fi
[ -z "${GIT_SYNC_TIMEOUT:-}" ] || set -- timeout "$GIT_SYNC_TIMEOUT" "$@"
shallow=
[ "$depth" = 0 ] || shallow=--depth=$depth

fetch() {
  rm -rf -- "$target"
  "$@" clone ${shallow:+"$shallow"} ${GIT_SYNC_BRANCH:+"--branch=$GIT_SYNC_BRANCH"} -- "$GIT_SYNC_REPO" "$target" || return
  if [ "$revision" != HEAD ]; then
    commit=$(git -C "$target" rev-parse --quiet --verify --end-of-options "$revision^{commit}") || {
      "$@" -C "$target" fetch ${shallow:+"$shallow"} -- origin "$revision" && commit=FETCH_HEAD
    } || return
    "$@" -C "$target" checkout --detach "$commit" || return
  fi
  case ${GIT_SYNC_SUBMODULES:-recursive} in
    off) ;;
    shallow) "$@" -C "$target" submodule update --init ;;
    *) "$@" -C "$target" submodule update --init --recursive ;;
  esac
}

failures=0
until fetch "$@"; do
  failures=$((failures + 1))
  allowed=${GIT_SYNC_MAX_SYNC_FAILURES:-0}
  [ "$allowed" -lt 0 ] || [ "$failures" -le "$allowed" ] || exit 1
  sleep "${GIT_SYNC_WAIT:-1}"
done
[ -z "${GIT_SYNC_PERMISSIONS:-}" ] || chmod -R -- "$GIT_SYNC_PERMISSIONS" "$target"
# The operator reads this, and gives it to the job's later pods as GIT_SYNC_PINNED.
report=${TORCHRELAY_TERMINATION_LOG:-/dev/termination-log}
[ ! -w "$report" ] || git -C "$target" --no-pager log -1 --format='commit %H' >"$report"
git -C "$target" --no-pager log -1 --format='Synced %H: %s'

# The first process of the MPS pod's container. The control daemons end with the container, so a supervisor that has
# been killed is followed by another, which takes them over.
drain=
trap 'drain=--drain; kill -TERM "$child"' TERM INT
while :; do
  started_with=$drain
  draplugin mps $drain &
  child=$!
  [ "$drain" = "$started_with" ] || kill -TERM "$child"
  wait "$child"
  status=$?
  # A signal ends the wait too, and then the child's own status is still to come.
  while [ -e "/proc/$child" ]; do
    wait "$child"
    status=$?
  done
  [ "$status" -gt 128 ] || exit "$status"
  sleep 0.5
done

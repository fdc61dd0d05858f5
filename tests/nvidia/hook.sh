#!/bin/sh
# Stands in for nvidia-cdi-hook, which no package registry has. It is as old as toolkit 1.16: it knows two commands,
# and fails on any other. It writes down the environment that the runtime gave it.
set -eu
if [ "$1" = --help ]; then
  printf 'COMMANDS:\n   create-symlinks  Makes links\n   update-ldcache   Runs ldconfig\n'
  exit
fi
# In a user namespace it may not.
[ ! -w /run ] || export -p >>/run/hook-environments
rootfs=$(sed 's/.*"bundle":"\([^"]*\)".*/\1/')/rootfs
case $1 in
create-symlinks)
  shift
  for link; do
    [ "$link" != --link ] || continue
    mkdir -p "$(dirname "$rootfs${link#*::}")"
    ln -sfn "${link%::*}" "$rootfs${link#*::}"
  done
  ;;
update-ldcache) /sbin/ldconfig -r "$rootfs" "$3" ;;
*) exit 3 ;;
esac

#!/bin/sh
# Runs Docker on a node of the bed: "start", "stop", or the arguments of its client.
set -eu
package=$PWD/../../.cache/docker.io/usr socket=unix:///run/bed-docker.sock
export PATH="$package/sbin:$package/bin:$PATH" DOCKER_CONFIG=/run/docker-client
unset DOCKER_CONTEXT DOCKER_TLS_VERIFY
case $1 in
start)
	echo '{}' >/run/docker.json
	setsid -f dockerd --host $socket --config-file /run/docker.json </dev/null >>"$BED_DIR/log/$(hostname)-dockerd.log" 2>&1
	;;
stop)
	pid=$(cat /run/docker.pid)
	kill "$pid"
	timeout 60 tail --pid "$pid" --sleep-interval 0.1 -f /dev/null
	;;
*) exec docker --host $socket "$@" ;;
esac

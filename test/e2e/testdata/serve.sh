#!/bin/sh
# Answers GET /cgi-bin/who on port 80 with this host's name and the client's address.
set -e
www=$(mktemp -d "${1:-/tmp}/www.XXXXXX")
mkdir "$www/cgi-bin"
printf '#!/bin/sh\necho\necho "$(hostname) $REMOTE_ADDR"\n' >"$www/cgi-bin/who"
chmod +x "$www/cgi-bin/who"
trap exit TERM
busybox httpd -f -p 80 -h "$www" &
wait

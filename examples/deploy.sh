#!/bin/sh
# Downloads an engine with curl, checks its digest, and only then puts it in place.
#   OCTAVO_URL=... OCTAVO_TOKEN=... examples/deploy.sh NAME REF TARGET FILE
# It prints "changed" or "unchanged", so that the caller knows whether to restart its service.
set -eu
[ $# -eq 4 ] || { echo "usage: $0 NAME REF TARGET FILE" >&2; exit 2; }
file=$4
partial=$(mktemp "$file.XXXXXX")
trap 'rm -f "$partial" "$partial.headers"' EXIT

digest() { sha256sum <"$1" | cut -d ' ' -f 1; }
header() { tr -d '\r"' <"$partial.headers" | sed -n "s/^$1: //Ip" | tail -n 1; }

# The token goes in on stdin, where other users' ps cannot see it.
status=$(echo "Authorization: Bearer ${OCTAVO_TOKEN:-none}" | curl --silent --show-error --retry 5 --header @- \
  --header "If-None-Match: \"$([ ! -f "$file" ] || digest "$file")\"" \
  --dump-header "$partial.headers" --output "$partial" --write-out '%{http_code}' \
  "${OCTAVO_URL:-http://127.0.0.1:8000}/v1/models/$1/versions/$2/engine?target=$3")

case $status in
  304) echo unchanged; exit 0 ;;
  200) ;;
  *) cat "$partial" >&2; echo >&2; exit 1 ;;
esac
[ "$(digest "$partial")" = "$(header etag)" ] || { echo "The download is damaged." >&2; exit 1; }
chmod 644 "$partial"
mv "$partial" "$file"
echo "Version $(header octavo-version). $(header octavo-loads-on)" >&2
echo changed

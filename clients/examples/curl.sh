#!/usr/bin/env bash
# Asks and rates with curl. Needs jq.
set -euo pipefail

post() {
  curl --silent --show-error --fail "${PAWL_URL:-http://127.0.0.1:8400}/v1/$1" --data "$2" \
    --header "Authorization: Bearer ${PAWL_API_KEY:-none}" --header "Content-Type: application/json"
}

reply=$(post chat/completions '{"model": "support", "messages": [{"role": "user", "content": "My card has not arrived."}]}')
jq --raw-output '.choices[0].message.content' <<< "$reply"

id=$(jq --raw-output .id <<< "$reply")
post feedback "{\"id\": \"$id\", \"rating\": \"up\"}" > /dev/null
echo "Rated $id"

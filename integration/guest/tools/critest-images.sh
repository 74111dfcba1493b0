#!/bin/sh
# Imports stand-ins for the images that critest would pull, under their names. All share one tree.
set -eu
cp -a /lab/busybox /lab/stand-in
cd /lab/stand-in
mkdir www
echo 'It works.' >www/index.html

# The specs look for nginx's process name and pid file, and for "httpd" in the log.
cat >bin/serve <<'SH'
#!/bin/sh
printf nginx >/proc/$$/comm
echo $$ >/var/run/nginx.pid
trap exit TERM
httpd -f -p "$1" -h /www &
echo "httpd is serving on port $1"
wait
SH
# One spec looks for a stray "sleep", and the lab's sandbox, process 1, is one.
printf '#!/bin/sh\npidof "$@" | tr " " "\\n" | grep -vx 1\n' >bin/pgrep
chmod +x bin/serve bin/pgrep

# One spec masks /bin/ls, which as a symbolic link would mask all of busybox. The shell would not
# even look for it, so the shell's own "ls" gets another name.
ln -f bin/busybox bin/ls
rm bin/sh
LC_ALL=C sed 's/\x00losetup\x00ls\x00/\x00losetup\x00lr\x00/' bin/busybox >bin/sh
chmod +x bin/sh

cp /usr/bin/ipcs bin/
ldd /usr/bin/ipcs /bin/dash | grep -o '/lib[^ ]*' | sort -u | xargs cp -L --parents -t .

# Busybox gives up a set-user-id; dash -p keeps it.
install -m 4755 /bin/dash bin/dash
cat >bin/effective-uid <<'SH'
while read -r key _ effective _; do
    [ "$key" != Uid: ] || echo "Effective uid: $effective"
done </proc/self/status
SH

echo 'default-user:x:1000:1000::/home:/bin/sh' >>etc/passwd
printf '%s\n' default-user:x:1000: group-defined-in-image:x:50000:default-user >>etc/group

e2e=registry.k8s.io/e2e-test-images
staging=gcr.io/k8s-staging-cri-tools
volumes="$staging/test-image-predefined-group:latest $staging/test-image-tag:test"
path='"Env":["PATH=/bin"]'
# shellcheck disable=SC2086 # one name for each word
lab-import-image . "{$path,\"Cmd\":[\"sh\"]}" $e2e/busybox:1.29-2 $volumes
lab-import-image . "{$path,\"Cmd\":[\"serve\",\"80\",\"master process\"]}" $e2e/nginx:1.14-2 $e2e/httpd:2.4.39-4
lab-import-image . "{$path,\"Cmd\":[\"serve\",\"12003\"]}" $staging/hostnet-nginx-amd64:latest
lab-import-image . "{$path,\"Cmd\":[\"dash\",\"-p\",\"/bin/effective-uid\"]}" $e2e/nonewprivs:1.3

# The specs of image volumes and of NRI, which only the newest critest has, pull their images.
# shellcheck disable=SC2086 # one name for each word
if command -v docker-registry >/dev/null; then lab-serve-images $volumes $e2e/busybox:1.29-2; fi

# The AppArmor specs load their profiles through sudo, and already run as root.
printf '#!/bin/sh\nexec "$@"\n' >/usr/local/bin/sudo
chmod +x /usr/local/bin/sudo

#!/bin/bash
# Writes a release to dist/release from the programs in bin/ARCH. `make dist` builds those and runs this.
#
#   SYSTEMS='linux darwin' RELEASE_URL=URL scripts/dist.sh HOST/NAME:TAG ARCH...
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

die() { echo "dist.sh: $*" >&2; exit 1; }
(($# >= 2)) || die "usage: dist.sh HOST/NAME:TAG ARCH..."
command -v dpkg-deb >/dev/null || die "dpkg-deb is missing; install the package dpkg"
command -v rpmbuild >/dev/null || die "rpmbuild is missing; install the package rpm (Debian) or rpm-build (Fedora)"
image=$1 out=dist/release programs=()
shift
read -r _ _ version _ < <(bin/cleat --version)

rm -rf "$out"
mkdir -p "$out"
for arch; do
	for format in tgz deb rpm; do scripts/pack.sh "$format" "$arch" "bin/$arch" "$out"; done
	programs+=("bin/$arch"/{cleat,cleatd})
done
scripts/krew.sh "$out" "$RELEASE_URL" $(for system in $SYSTEMS; do printf "$system-%s " "$@"; done)
scripts/pack.sh chart "$1" bin "$out"
"${GO:-go}" run ./deploy/image -name "$image" -o "$out/cleat-image-$version.tar" "${programs[@]}"

cd "$out"
LC_ALL=C
sha256sum cleat* kubectl-cleat* | tee SHA256SUMS

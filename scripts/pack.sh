#!/bin/bash
# Packs the programs in PROGRAMS, which were built for ARCH, into the directory OUT.
# bin/ must hold this machine's build, which gives the plugins' names, the completions and the help.
#
#   scripts/pack.sh tgz|deb|rpm|chart amd64|arm64 PROGRAMS OUT
set -euo pipefail
umask 022

die() { echo "pack.sh: $*" >&2; exit 1; }
[[ $# == 4 && $1 =~ ^(tgz|deb|rpm|chart)$ && $2 =~ ^(amd64|arm64)$ ]] || die "usage: pack.sh tgz|deb|rpm|chart amd64|arm64 PROGRAMS OUT"
format=$1 arch=$2 programs=$(realpath "$3") out=$(realpath "$4")
cd "$(dirname "${BASH_SOURCE[0]}")/.."

read -r _ _ version _ < <(bin/cleat --version)
# Every date in a package is the commit's, so the same commit gives the same bytes.
SOURCE_DATE_EPOCH=${SOURCE_DATE_EPOCH:-$(git log -1 --format=%ct)} || die "outside a git checkout, set SOURCE_DATE_EPOCH"
export SOURCE_DATE_EPOCH
# A later commit of the same version is an upgrade.
revision=$(date -u -d "@$SOURCE_DATE_EPOCH" +%Y%m%d%H%M%S)

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
tree=$work/tree
mkdir "$tree"

# It has no entry for the directory itself, whose owner and mode tar would change.
write_tgz() { # FILE
	(cd "$tree" && LC_ALL=C && tar --sort=name --owner=0 --group=0 --numeric-owner --mtime="@$SOURCE_DATE_EPOCH" -c -- *) | gzip -n >"$1"
}

# Lays out a directory as `cleat install` does.
plugin_dir() { # DIR
	local file
	bin/cleat install --agent=false --bin-dir "$1" >/dev/null
	rm "$1/.cleat-plugins"
	for file in "$1"/*; do
		[[ -L $file ]] || install "$programs/cleat" "$file"
	done
	install "$programs/cleatd" "$1"
}

# No path here belongs to a distribution's CNI plugins, and no runtime looks at one unless it is told to.
package_tree() { # ZSH-DIR
	local file usr=$tree/usr
	local units=$usr/lib/systemd/system share=$usr/share
	plugin_dir "$usr/libexec/cleat"
	# Those copies guard against other installers, and none writes here.
	for file in "$usr"/libexec/cleat/*; do
		[[ ${file##*/} =~ ^cleatd?$ ]] || ln -sf cleat "$file"
	done
	mkdir -p "$usr/bin" "$units" "$share"/{man/man8,doc/cleat,bash-completion/completions,fish/vendor_completions.d,"zsh/$1"}
	ln -s ../libexec/cleat/{cleat,cleatd} "$usr/bin"

	sed 's|/usr/local/bin/|/usr/bin/|' deploy/systemd/cleatd.service >"$units/cleatd.service"
	# The reference plugins' package has units named cni-dhcp, on the same socket.
	for file in service socket; do
		sed -e 's|/opt/cni/bin/|/usr/libexec/cleat/|; s|cni-dhcp\.|cleat-dhcp.|g' -e "/^Description=/a Conflicts=cni-dhcp.$file" \
			"deploy/systemd/cni-dhcp.$file" >"$units/cleat-dhcp.$file"
	done

	bin/cleat completion bash >"$share/bash-completion/completions/cleat"
	bin/cleat completion fish >"$share/fish/vendor_completions.d/cleat.fish"
	bin/cleat completion zsh >"$share/zsh/$1/_cleat"
	CGO_ENABLED=0 TZ=UTC "${GO:-go}" run -trimpath ./deploy/man bin/cleatd "$share/man/man8"
	gzip -9n "$share"/man/man8/*
	# The pages keep their places, so that their links hold.
	cp -r --no-preserve=mode docs README.md CHANGELOG.md deploy/systemd/before-runtimes.conf "$share/doc/cleat"
}

pack_tgz() {
	plugin_dir "$tree"
	write_tgz "$out/cleat-$version-linux-$arch.tgz"
}

pack_chart() {
	cp -r --no-preserve=mode deploy/chart "$tree/cleat"
	write_tgz "$out/cleat-chart-$version.tgz"
}

pack_deb() {
	local size
	package_tree vendor-completions
	size=$(find "$tree" -type f -printf '%s\n' | awk '{total += $1} END {print int(total / 1024)}')
	install -D -t "$tree/DEBIAN" deploy/deb/{postinst,prerm,postrm}
	sed "s/@VERSION@/$version-$revision/; s/@ARCH@/$arch/; s/@SIZE@/$size/" deploy/deb/control >"$tree/DEBIAN/control"
	(cd "$tree" && find usr -type f | LC_ALL=C sort | xargs md5sum >DEBIAN/md5sums)
	# Every dpkg reads gzip.
	dpkg-deb --root-owner-group -Zgzip -z6 --build "$tree" "$out/cleat_${version}_$arch.deb" >/dev/null
}

pack_rpm() {
	local -A machine=([amd64]=x86_64 [arm64]=aarch64)
	package_tree site-functions
	rpmbuild --quiet -bb --target "${machine[$arch]}-linux" -D "_topdir $work" -D "_dbpath $work/db" -D "_tmppath $work" -D "tree $tree" \
		-D "cleat_version $version" -D "cleat_release $revision" \
		-D 'use_source_date_epoch_as_buildtime 1' -D 'clamp_mtime_to_source_date_epoch 1' deploy/rpm/cleat.spec
	mv "$work"/RPMS/*/*.rpm "$out/cleat-$version.${machine[$arch]}.rpm"
}

"pack_$format"

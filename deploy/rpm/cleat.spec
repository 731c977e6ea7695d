# scripts/pack.sh defines cleat_version, cleat_release and tree, which holds the files.
%global __os_install_post %{nil}
%global debug_package %{nil}
%global _build_id_links none
%global _buildhost cleat.invalid
# RHEL 8 reads these, also in FIPS mode.
%global _binary_payload w6.gzdio
%global _binary_filedigest_algorithm 8
%global units cleatd.service cleat-dhcp.socket cleat-dhcp.service

Name: cleat
Version: %{cleat_version}
Release: %{cleat_release}
Summary: Container networking that leaves nothing behind
License: Unspecified
AutoReqProv: no

%description
CNI plugins that take the place of the reference plugins, and a node agent.
The package starts the agent, which idles until Cleat is in use. Run
"cleat install", or give the runtime /usr/libexec/cleat as its plugin directory.

%install
cp -a %{tree}/. %{buildroot}

%post
# The agent is enabled once, so a later choice of the operator's stands. An upgrade restarts what already runs.
# One that is set up for an overlay must not start before its operator says so.
start=
if [ "$1" = 1 ] && ! grep -qs '^[[:space:]]*CLEATD_ARGS=' /etc/default/cleatd; then
	systemctl --quiet enable cleatd.service || :
	start=yes
fi
if [ -d /run/systemd/system ]; then
	systemctl daemon-reload || :
	[ "$1" = 1 ] || systemctl try-restart cleatd.service cleat-dhcp.service || :
	[ -z "$start" ] || systemctl start cleatd.service || :
else
	echo "cleat: systemd is not running, so healing is off until cleatd --standalone runs."
fi
if [ -e /opt/cni/bin/cleat ] && [ "$(cksum </opt/cni/bin/cleat)" != "$(cksum </usr/libexec/cleat/cleat)" ]; then
	echo "cleat: /opt/cni/bin has another build of Cleat. To update it, run: cleat install"
fi

# RPM has no diversions. So after an upgrade of one of these, each plugin that Cleat had replaced is replaced again.
%triggerin -- containernetworking-plugins cni-plugins kubernetes-cni
for kept in /usr/libexec/cni/.cleat-replaced/* /opt/cni/bin/.cleat-replaced/*; do
	dir=$(dirname "$(dirname "$kept")")
	name=$(basename "$kept")
	plugin=$dir/$name
	if [ -e "$dir/cleat" ] && [ -f "$plugin" ] && [ ! -L "$plugin" ] && [ "$(cksum <"$plugin")" != "$(cksum <"$dir/cleat")" ]; then
		rm -f "$dir/.cleat-draft"
		case $name in
		# Their makers' installers write through a link, which would put their program in the place of every plugin.
		flannel | multus-shim | whereabouts) cp -p "$dir/cleat" "$dir/.cleat-draft" ;;
		*) ln -s cleat "$dir/.cleat-draft" ;;
		esac && ln -f "$plugin" "$kept" && mv -T "$dir/.cleat-draft" "$plugin" || rm -f "$dir/.cleat-draft"
	fi
done

%preun
# Containers keep their network, and the ledger stays: only `cleat uninstall` removes those.
[ "$1" = 0 ] || exit 0
systemctl --quiet disable %{units} || :
if [ -d /run/systemd/system ]; then
	systemctl stop %{units} || :
fi
if [ -e /opt/cni/bin/cleat ]; then
	echo "cleat: the copy in /opt/cni/bin stays in use, with no agent. Run /opt/cni/bin/cleat install to heal again, or /opt/cni/bin/cleat uninstall to remove it."
fi

%postun
if [ "$1" = 0 ] && [ -d /run/systemd/system ]; then
	systemctl daemon-reload || :
fi

%files
%defattr(-,root,root,-)
/usr/bin/*
/usr/libexec/cleat
/usr/lib/systemd/system/*
/usr/share/bash-completion/completions/cleat
/usr/share/fish/vendor_completions.d/cleat.fish
/usr/share/zsh/site-functions/_cleat
%doc /usr/share/doc/cleat
%doc /usr/share/man/man8/*

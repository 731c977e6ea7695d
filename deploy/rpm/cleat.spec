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
Installing the package starts no service and changes no network. Run
"cleat install", or give the runtime /usr/libexec/cleat as its plugin directory.

%install
cp -a %{tree}/. %{buildroot}

%post
# Nothing is enabled or started. An upgrade restarts what already runs.
if [ -d /run/systemd/system ]; then
	systemctl daemon-reload || :
	[ "$1" = 1 ] || systemctl try-restart cleatd.service cleat-dhcp.service || :
fi
if [ -e /opt/cni/bin/cleat ] && [ "$(cksum </opt/cni/bin/cleat)" != "$(cksum </usr/libexec/cleat/cleat)" ]; then
	echo "cleat: /opt/cni/bin has another build of Cleat. To update it, run: cleat install"
fi

%preun
# Containers keep their network, and the ledger stays: only `cleat uninstall` removes those.
[ "$1" = 0 ] || exit 0
if [ -d /run/systemd/system ]; then
	systemctl --quiet disable --now %{units} || :
fi
if [ -e /opt/cni/bin/cleat ]; then
	echo "cleat: the copy in /opt/cni/bin stays in use. To remove it, run: /opt/cni/bin/cleat uninstall"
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

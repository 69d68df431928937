# rpmbuild --rebuild gpu-mode-*.src.rpm [--define 'slurm_prefix /opt/slurm'] builds offline against the site's Slurm.
# slurm_include_dir and slurm_plugin_dir can be defined too. --with rustup takes the cargo on PATH, which no RPM owns.

%bcond_with rustup

%global upstream_version 0.3.0
%global package_release 1

# make is always given the prefix, or it would take the plugin folder of whichever Slurm is first on PATH.
%global slurm_root %{?slurm_prefix}%{!?slurm_prefix:/usr}
%{!?slurm_include_dir: %global slurm_include_dir %{slurm_root}/include}
%global make_variables PREFIX=/usr GLIBC='%{?glibc}' SLURM_PREFIX='%{slurm_root}' SLURM_INCLUDE_DIR='%{slurm_include_dir}' %{?slurm_plugin_dir:SLURM_PLUGIN_DIR='%{slurm_plugin_dir}'}

# Such as 24.11, and the N of that release's libslurm.so.N, which no header gives.
%global slurm_number %(awk '$2 == "SLURM_VERSION_NUMBER" && /^.define/ { print $3 }' %{slurm_include_dir}/slurm/slurm_version.h 2>/dev/null | grep . || echo 0)
%global slurm_release %(n=%{slurm_number}; echo $((n >> 16)).$(echo 0$((n >> 8 & 255)) | tail -c 3))
%global slurm_soname %(readelf -d $(ls %{slurm_include_dir}/../lib*/libslurm.so %{slurm_include_dir}/../lib/*/libslurm.so 2>/dev/null | head -n 1) 2>/dev/null | grep -o 'libslurm.so.[0-9]*' | head -n 1 | grep . || echo libslurm.so.unknown)

# A Slurm under a prefix has a plugin package of its own name, so that several can be installed side by side.
%global spank spank%{?slurm_prefix:-%{slurm_release}}

# The programs are stripped when they are linked.
%global debug_package %{nil}
%global _build_id_links none
%global _binary_payload w9.gzdio
# The sources are compressed already.
%global _source_payload w1.gzdio

Name:           gpu-mode
Version:        %{upstream_version}
Release:        %{package_release}%{?dist}
Summary:        Per-job NVIDIA GPU compute modes for Slurm: daemon and command
License:        MIT OR Apache-2.0
Source0:        gpu-mode-%{upstream_version}.tar.gz
Source1:        gpu-mode-%{upstream_version}-vendor.tar.gz
# The plugin and the programs work together only in one version. Neither requires the other, because a login node has
# only the plugin.
Conflicts:      gpu-mode-spank < %{upstream_version}
# No RPM provides these on Debian. A source RPM lists them wherever it was made, for `dnf builddep`.
%if 0%{?rhel}%{?fedora}%{?making_source_rpm}
BuildRequires:  clang-devel, gcc, make, binutils
%if %{without rustup}
BuildRequires:  cargo >= 1.85
%endif
%if 0%{!?slurm_prefix:1}
BuildRequires:  (slurm-devel >= 22.05 or slurm-devel-ohpc >= 22.05)
%endif
%endif

%description
prologd sets the compute mode of a Slurm job's GPUs, puts it back afterwards
and keeps an audit log. The gpu-mode command is the admin's tool.
Install this package on compute nodes.

%package %{spank}
Version:        %{upstream_version}+slurm%{slurm_release}
Summary:        The --gpu-mode option for Slurm %{slurm_release}
# The source is MIT OR Apache-2.0, but the plugin is compiled with Slurm's headers.
License:        GPL-2.0-or-later
Conflicts:      gpu-mode < %{upstream_version}, gpu-mode > %{upstream_version}
%if 0%{!?slurm_prefix:1}
Requires:       %{slurm_soname}()(64bit)
%endif

%description %{spank}
The SPANK plugin that gives sbatch, salloc and srun the --gpu-mode option.
Install it on login and compute nodes. It needs no NVIDIA driver, and does
nothing until plugstack.conf includes it.

%prep
%setup -q -n gpu-mode-%{upstream_version} -a 1

%build
make need-plugin-folder need-library all %{make_variables}

%install
make install DESTDIR=%{buildroot} %{make_variables}
install -d -m 750 %{buildroot}/var/log/gpu-mode
mkdir -p target/scriptlets
plugin=$(cd %{buildroot} && find . -name gpu_mode.so | cut -c 2-)
printf '%%%%attr(755, root, root) %%s\n' "$plugin" "$(dirname "$plugin")/gpu-mode-helper" >target/scriptlets/spank-files
{
    cat packaging/scriptlets/placement.sh
    echo "refuse_if_misplaced '$(dirname "$plugin")'"
} >target/scriptlets/spank-pre
{
    cat packaging/scriptlets/guard.sh
    echo "[ \"\$1\" != 0 ] || refuse_if_needed '$(dirname "$plugin")/gpu-mode-helper' '%{?slurm_prefix}'"
} >target/scriptlets/spank-preun
{
    cat packaging/scriptlets/guard.sh packaging/scriptlets/systemd.sh
    echo '[ "$1" != 0 ] || { refuse_if_needed /usr/bin/gpu-mode && before_removal; }'
} >target/scriptlets/preun
{
    cat packaging/scriptlets/systemd.sh
    echo after_install
} >target/scriptlets/posttrans

%preun -f target/scriptlets/preun

%posttrans -f target/scriptlets/posttrans

%postun
[ ! -d /run/systemd/system ] || systemctl daemon-reload || :

%pre %{spank} -f target/scriptlets/spank-pre

%preun %{spank} -f target/scriptlets/spank-preun

%files
/usr/bin/gpu-mode
/usr/sbin/prologd
/usr/libexec/gpu-mode
/usr/lib/systemd/system/*
/usr/share/bash-completion/completions/gpu-mode
/usr/share/man/man?/*
%dir /etc/gpu-mode
%config(noreplace) /etc/gpu-mode/prologd.toml
%config(noreplace) /etc/logrotate.d/gpu-mode
%dir %attr(750, root, root) /var/log/gpu-mode
# These would keep the modes of the checkout, and so its owner's umask.
%defattr(644, root, root, 755)
%license LICENSE-MIT LICENSE-APACHE
%doc README.md CHANGELOG.md CONTRIBUTING.md docs

%files %{spank} -f target/scriptlets/spank-files
/usr/share/gpu-mode
%defattr(644, root, root, 755)
%license LICENSE-MIT LICENSE-APACHE

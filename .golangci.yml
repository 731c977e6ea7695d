version: "2"
run:
  build-tags: [e2e, vm]
linters:
  enable:
    - depguard
    - errorlint
    - exhaustive
    - gocritic
    - misspell
    - modernize
    - nolintlint
    - revive
    - unconvert
    - unparam
    - usetesting
  settings:
    # Imports point down the layers of docs/design/architecture.md.
    depguard:
      rules:
        below-ways-in:
          files: ["**/internal/{cluster,multinet,overlay,policy,whereabouts,adopt,attach,chain,engine,cri,delegate,devices,dhcp,firewall,ipam,link,shape,agentapi,cni,filelock,install,kernel,ledger,logfile,program,release,subnetenv}/**", "!$test"]
          deny:
            - pkg: github.com/cleatnet/cleat/internal/agent$
            - pkg: github.com/cleatnet/cleat/internal/cli
            - pkg: github.com/cleatnet/cleat/internal/doctor
            - pkg: github.com/cleatnet/cleat/internal/netavark
            - pkg: github.com/cleatnet/cleat/internal/ocicnitool
            - pkg: github.com/cleatnet/cleat/internal/plugin
            - pkg: github.com/cleatnet/cleat/internal/sandbox
            - pkg: github.com/cleatnet/cleat/internal/uninstall
            - pkg: github.com/cleatnet/cleat/internal/wrapper
        below-cluster:
          files: ["**/internal/{adopt,attach,chain,engine,cri,delegate,devices,dhcp,firewall,ipam,link,shape,agentapi,cni,filelock,install,kernel,ledger,logfile,program,release,subnetenv}/**", "!$test"]
          deny:
            - pkg: github.com/cleatnet/cleat/internal/cluster
            - pkg: github.com/cleatnet/cleat/internal/multinet
            - pkg: github.com/cleatnet/cleat/internal/overlay
            - pkg: github.com/cleatnet/cleat/internal/policy
            - pkg: github.com/cleatnet/cleat/internal/whereabouts
        below-engine:
          files: ["**/internal/{cri,delegate,devices,dhcp,firewall,ipam,link,shape,agentapi,cni,filelock,install,kernel,ledger,logfile,program,release,subnetenv}/**", "!$test"]
          deny:
            - pkg: github.com/cleatnet/cleat/internal/adopt
            - pkg: github.com/cleatnet/cleat/internal/attach
            - pkg: github.com/cleatnet/cleat/internal/engine
            - pkg: github.com/cleatnet/cleat/internal/chain
        below-parts:
          files: ["**/internal/{agentapi,cni,filelock,install,kernel,ledger,logfile,program,release,subnetenv}/**", "!$test"]
          deny:
            - pkg: github.com/cleatnet/cleat/internal/cri
            - pkg: github.com/cleatnet/cleat/internal/delegate
            - pkg: github.com/cleatnet/cleat/internal/devices
            - pkg: github.com/cleatnet/cleat/internal/dhcp
            - pkg: github.com/cleatnet/cleat/internal/firewall
            - pkg: github.com/cleatnet/cleat/internal/ipam
            - pkg: github.com/cleatnet/cleat/internal/link
            - pkg: github.com/cleatnet/cleat/internal/shape
        # cleat starts several times for each container, and must stay small.
        agent-only:
          files: ["**/internal/**", "**/ocicni/**", "**/cmd/cleat/**", "!$test", "!**/internal/{agent,cluster,cri,devices,nettest,overlay,policy,whereabouts}/**", "!**/internal/dhcp/*/**"]
          deny:
            - pkg: net/http
            - pkg: k8s.io
            - pkg: go.etcd.io
            - pkg: google.golang.org/grpc
            - pkg: github.com/prometheus
            - pkg: github.com/cleatnet/cleat/internal/agent$
            - pkg: github.com/cleatnet/cleat/internal/cluster
            - pkg: github.com/cleatnet/cleat/internal/cri
            - pkg: github.com/cleatnet/cleat/internal/devices
            - pkg: github.com/cleatnet/cleat/internal/overlay
            - pkg: github.com/cleatnet/cleat/internal/policy
            - pkg: github.com/cleatnet/cleat/internal/whereabouts
    exhaustive:
      default-signifies-exhaustive: true
    errcheck:
      # What is written through these is checked at Flush or Close, or goes to the terminal.
      exclude-functions: [fmt.Fprint, fmt.Fprintf, fmt.Fprintln]
  exclusions:
    presets: [std-error-handling]
formatters:
  enable: [gofmt]

GO ?= go
LINT_VERSION := v2.15.0
LINT := .cache/golangci-lint-$(LINT_VERSION)/golangci-lint
export CGO_ENABLED := 0

# The tests make namespaces, which takes root.
ROOT := $(if $(filter 0,$(shell id -u)),,sudo env "PATH=$$PATH:/usr/sbin:/sbin" CGO_ENABLED=0 "GOPROXY=$$($(GO) env GOPROXY)")

.PHONY: build demo test lint e2e bench packages clean

build:
	$(GO) build -trimpath -ldflags='-s -w' -o bin/cleat ./cmd/cleat

demo: build
	$(GO) run ./demo bin/cleat

packages:
	scripts/packages.sh

test: packages
	$(ROOT) scripts/test.sh $(ARGS)

lint: $(LINT)
	@unformatted=$$(gofmt -l $$($(GO) list -tags e2e -f '{{.Dir}}' ./...)); test -z "$$unformatted" || { echo "Run gofmt on: $$unformatted"; exit 1; }
	$(GO) vet -tags e2e ./...
	$(LINT) run

$(LINT):
	GOBIN=$(abspath $(dir $@)) $(GO) install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(LINT_VERSION)

e2e: packages
	$(ROOT) scripts/e2e.sh $(ARGS)

bench: build packages
	$(ROOT) scripts/bench.sh $(ARGS)

clean:
	rm -rf bin .cache

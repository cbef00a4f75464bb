#include "code.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "error.h"
#include "linked.h"

enum { MAX_SYMBOL_BYTES = 256 };

#ifndef GORGON_LINKED_MODELS
const GorgonSymbol gorgon_linked_symbols[] = {{NULL, NULL}};
#endif

static const char *isa_of(const Json *variant) { return gorgon_json_get(variant, "isa")->text; }

static GorgonEntry find_entry(const Manifest *manifest, void *loaded, const char *isa, const char *entry) {
    char name[MAX_SYMBOL_BYTES];
    snprintf(name, sizeof name, "%s_%s_%s", manifest->symbol_prefix, isa, entry);
    if (loaded) return (GorgonEntry)gorgon_find_function(loaded, name);
    for (const GorgonSymbol *symbol = gorgon_linked_symbols; symbol->name; symbol++) {
        if (!strcmp(symbol->name, name)) return symbol->entry;
    }
    return NULL;
}

static bool is_linked(const Manifest *manifest, const Json *variant) {
    return find_entry(manifest, NULL, isa_of(variant), "verify");
}

static const char *missing_feature(const Json *variant) {
    JSON_EACH(feature, gorgon_json_get(variant, "cpu_features")) {
        if (!gorgon_cpu_has(feature->text)) return feature->text;
    }
    return NULL;
}

static gorgon_status choose_isa(const Bundle *bundle, bool linked, Code *code) {
    const char *wanted = getenv("GORGON_ISA"), *plainest = "", *missing = "";
    JSON_EACH(variant, bundle->manifest.variants) {
        if (linked && !is_linked(&bundle->manifest, variant)) continue;
        plainest = isa_of(variant);
        missing = missing_feature(variant);
        if (!missing && (!code->isa || (wanted && !strcmp(wanted, plainest)))) code->isa = plainest;
    }
    if (code->isa) return GORGON_OK;
    return gorgon_fail(GORGON_ERROR_DEVICE, "%s is built for %s and this CPU lacks %s; package it for this device",
                       gorgon_bundle_path(bundle, linked ? MANIFEST_FILE : LIBRARY_FILE).text, plainest, missing);
}

static gorgon_status load(const Bundle *bundle, Code *code) {
    Path path = gorgon_bundle_path(bundle, LIBRARY_FILE);
    TRY(gorgon_bundle_check(bundle, LIBRARY_FILE));
    const char *reason = gorgon_load_code(path.text, &code->loaded);
    if (!reason) return GORGON_OK;
    return gorgon_fail(GORGON_ERROR_DEVICE, "cannot load %s: %s; package the model for this device", path.text, reason);
}

static gorgon_status lacks(const Bundle *bundle, const Code *code, const char *name) {
    return gorgon_fail(GORGON_ERROR_BUNDLE, "%s does not match %s, which lacks %s for %s; package the model again",
                       gorgon_bundle_path(bundle, MANIFEST_FILE).text, code->loaded ? LIBRARY_FILE : "the linked code",
                       name, code->isa);
}

static gorgon_status bind(const Bundle *bundle, const Code *code, const char *name, GorgonEntry *entry) {
    *entry = find_entry(&bundle->manifest, code->loaded, code->isa, name);
    return *entry ? GORGON_OK : lacks(bundle, code, name);
}

static gorgon_status bind_entries(const Bundle *bundle, Code *code) {
    const Manifest *manifest = &bundle->manifest;
    TRY(bind(bundle, code, "plant", &code->plant));
    TRY(bind(bundle, code, "choose", &code->choose));
    TRY(bind(bundle, code, "verify", &code->verify));
    TRY(bind(bundle, code, "accept", &code->accept));
    TRY(bind(bundle, code, "commit", &code->commit));
    if (manifest->drafter) TRY(bind(bundle, code, manifest->drafter_reads_text ? "catch_up" : "observe", &code->read));
    for (int32_t level = 0; level < manifest->level_count; level++) {
        TRY(bind(bundle, code, manifest->levels[level], &code->levels[level]));
    }
    return GORGON_OK;
}

static gorgon_status start_pool(const Bundle *bundle, int32_t threads, Code *code) {
    GorgonPool *(*create)(int32_t) = gorgon_pool_create;
    code->run = gorgon_pool_run;
    code->destroy_pool = gorgon_pool_destroy;
    if (code->loaded) {
        create = (GorgonPool * (*)(int32_t)) gorgon_find_function(code->loaded, "gorgon_pool_create");
        code->run = (PoolRunner)gorgon_find_function(code->loaded, "gorgon_pool_run");
        code->destroy_pool = (void (*)(GorgonPool *))gorgon_find_function(code->loaded, "gorgon_pool_destroy");
        if (!create || !code->run || !code->destroy_pool) return lacks(bundle, code, "a thread pool");
    }
    code->pool = create(threads);
    if (code->pool) return GORGON_OK;
    return gorgon_fail(GORGON_ERROR_RESOURCES, "cannot start %d threads; ask for fewer", threads);
}

gorgon_status gorgon_code_open(const Bundle *bundle, int32_t threads, Code *code) {
    const Manifest *manifest = &bundle->manifest;
    bool linked = false;
    JSON_EACH(variant, manifest->variants) linked |= is_linked(manifest, variant);
    if (!linked && !gorgon_json_get(manifest->files, LIBRARY_FILE)) {
        return gorgon_fail(GORGON_ERROR_BUNDLE,
                           "%s is for code (%s) that is not linked into this program; "
                           "use a bundle and a library from the same run of `gorgon package`",
                           gorgon_bundle_path(bundle, MANIFEST_FILE).text, manifest->symbol_prefix);
    }
    TRY(choose_isa(bundle, linked, code));
    if (!linked) TRY(load(bundle, code));
    TRY(bind_entries(bundle, code));
    return start_pool(bundle, threads, code);
}

void gorgon_code_close(Code *code) {
    if (code->pool) code->destroy_pool(code->pool);
    if (code->loaded) gorgon_unload_code(code->loaded);
}

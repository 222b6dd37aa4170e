// The loop of guards.py. It calls Python's C functions through pointers, so it needs no header of Python's.

typedef void* Object;
typedef long long Long;

struct Python {
    Object (*dict_item)(Object, Object);
    int (*dict_next)(Object, Long*, Object*, Object*);
    Object (*list_item)(Object, Long);
    Long (*list_size)(Object);
    Object (*class_attribute)(Object, Object);
    Object (*call)(Object);
    void (*release)(Object);
    void (*clear_error)();
};

const int AHEAD = 16;  // The table has so many entries after its last.

enum Kind { END, ITEM, KEYS, ELEMENT, LENGTH, CLASS_ATTRIBUTE, MEMBER, SETTING, BYTES, POINTER, VERSION };

struct Entry {
    Long kind;
    Object holder, key, expected;
    union {
        Object (*getter)(Object, Object, Object);  // Of a MEMBER.
        Entry* group;                              // Of a VERSION: the entries that hold while it stays.
    };
};

static bool is(const Python& python, Object owned, Object expected) {
    owned ? python.release(owned) : python.clear_error();
    return owned == expected;
}

static bool holds(const Python& python, const Entry& entry) {
    switch (entry.kind) {
        case POINTER: return *(Object*)entry.holder == entry.expected;
        case BYTES: return !__builtin_memcmp(entry.holder, entry.expected, Long(entry.key));
        case ITEM: return python.dict_item(entry.holder, entry.key) == entry.expected;
        case ELEMENT: return python.list_item(entry.holder, Long(entry.key)) == entry.expected;
        case LENGTH: return python.list_size(entry.holder) == Long(entry.expected);
        case CLASS_ATTRIBUTE: return python.class_attribute(entry.holder, entry.key) == entry.expected;
        case MEMBER: return is(python, entry.getter(entry.key, entry.holder, 0), entry.expected);
        case SETTING: return is(python, python.call(entry.holder), entry.expected);
    }
    Object key, *expected = (Object*)entry.expected;  // KEYS: they end with a null.
    for (Long position = 0; python.dict_next(entry.holder, &position, &key, 0);)
        if (key != *expected++) return false;
    return !*expected;
}

// The first entry that does not hold, or null. Between two calls, most of what they point to leaves the cache.
extern "C" Entry* first_change(const Python* python, Entry* entry) {
    for (; entry->kind != END; entry++) {
        const Entry& later = entry[AHEAD];
        __builtin_prefetch(later.holder);
        for (Long at = 0; later.kind == BYTES && at < Long(later.key); at += 64) {
            __builtin_prefetch((char*)later.holder + at + 63);
            __builtin_prefetch((char*)later.expected + at);
        }
        if (entry->kind != VERSION) {
            if (!holds(*python, *entry)) return entry;
            continue;
        }
        Long version = *(Long*)entry->holder & Long(entry->key);  // A class that has none has 0.
        if (version && version == Long(entry->expected)) continue;
        if (Entry* changed = first_change(python, entry->group)) return changed;
        entry->expected = Object(version);
    }
    return 0;
}

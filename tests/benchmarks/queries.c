/* A DNS load generator for many guests, and a forwarder that answers for every name.
 *
 * Usage: queries once|repeat SECONDS SERVER_MAC SERVER_ADDRESS
 *   Standard input has a line "G IFINDEX MAC ADDRESS" for each guest, and then a line
 *   "Q NAME TYPE DATA" for each question. NAME is in wire format, and DATA is the record that must
 *   come back, or "-" for the forwarder's. Both are in hex. A first label of 16 "#" is replaced by
 *   one that no query has had before. `once` ends after the last question.
 *   Prints: answered, wrong, lost, seconds, CPU seconds.
 *
 * Usage: queries forwarder PORT
 *   Serves on loopback. For each byte on standard input, prints how many queries it has received.
 *   Ends with its standard input.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <linux/if_packet.h>
#include <net/ethernet.h>
#include <netinet/ether.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { A = 1, CNAME = 5, SOA = 6, AAAA = 28 };
enum { MAX_GUESTS = 1 << 12, MAX_QUESTIONS = 1 << 16, AT_ONCE = 128, HEADERS = 42, SIZE = 512 };
typedef unsigned char byte;

struct guest { int index; struct ether_addr mac; struct in_addr address; };
struct question { byte name[96], data[96]; int name_size, data_size, type; };
/* An id's remainder by AT_ONCE is the number of its query. */
struct query {
    struct guest *guest; struct question *question; uint16_t id; double asked;
    byte frame[SIZE]; struct sockaddr_ll to; struct iovec vector;
};

/* The flags and OPT records that stub resolvers send. */
static const struct stub { const char *flags, *opt; int opt_size; } stubs[] = {
    {"\1\0", "", 0},                                                      /* glibc and musl */
    {"\1\x20", "\0\0\x29\4\xb0\0\0\0\0\0\0", 11},                         /* glibc: edns0 trust-ad */
    {"\1\0", "\0\0\x29\5\xc0\0\0\0\0\0\0", 11},                           /* systemd-resolved */
    {"\1\x20", "\0\0\x29\4\xd0\0\0\0\0\0\x0c\0\x0a\0\x08........", 23},   /* dig, with a cookie */
    {"\1\0", "", 0},
};

static struct guest guests[MAX_GUESTS], server;
static struct question questions[MAX_QUESTIONS];
static struct query queries[AT_ONCE];
static struct mmsghdr unsent[2 * AT_ONCE], received[AT_ONCE];
static byte buffers[AT_ONCE][SIZE];
static struct iovec vectors[AT_ONCE];
static struct sockaddr_ll peers[AT_ONCE];
static int guest_count, question_count, unsent_count, in_flight, once;
static long answered, wrong, lost;
static double began, end, now;

static double seconds(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static byte *put(byte *at, const void *data, int size) { return mempcpy(at, data, size); }
static int get16(const byte *at) { return at[0] << 8 | at[1]; }
static void set16(byte *at, int value) { at[0] = value >> 8, at[1] = value; }

static int receive_all(int from) {
    for (int n = 0; n < AT_ONCE; n++) {
        vectors[n] = (struct iovec){buffers[n], SIZE};
        received[n].msg_hdr = (struct msghdr){&peers[n], sizeof *peers, &vectors[n], 1};
    }
    int count = recvmmsg(from, received, AT_ONCE, MSG_DONTWAIT, NULL);
    return count < 0 ? 0 : count;
}

/* The forwarder's first address for a name. Returns its size: a quarter of names have no AAAA. */
static int outside_address(const byte *name, int type, byte *address) {
    uint32_t hash = 2166136261;
    for (; *name; name++) hash = (hash ^ *name) * 16777619;
    memcpy(address, type == A ? "\xc6\x12.............." : "\x20\1\x0d\xb8............", 16);
    memcpy(address + (type == A ? 2 : 12), &hash, type == A ? 2 : 4);
    return type == A ? 4 : type == AAAA && hash >> 30 ? 16 : 0;
}

static byte *put_record(byte *at, int name_at, int type, const void *data, int size) {
    memcpy(at, "....\0\1\0\0\x0e\x10", 10);
    set16(at, 0xc000 | name_at), set16(at + 2, type), set16(at + 10, size);
    return put(at + 12, data, size);
}

/* Turns a query into its reply: an alias, as from a CDN, and two addresses or an SOA. */
static int answer(byte *message) {
    byte *at = message + 12 + strlen((char *)message + 12) + 5, address[16];
    int type = get16(at - 4), size = outside_address(message + 12, type, address);
    int alias_at = at + 12 - message;
    message[2] |= 0x80, message[3] = 0x80, message[7] = size ? 3 : 1, message[9] = !size;
    at = put_record(at, 12, CNAME, "\4edge\xc0\x0c", 7);
    if (size) {
        for (int n = 0; n < 2; n++, address[size - 1]++)
            at = put_record(at, alias_at, type, address, size);
    } else {
        const char soa[] = "\2ns\xc0\x0c\4root\xc0\x0c" "\0\0\0\1\0\0\1\0\0\0\1\0\0\1\0\0\0\0\1\x2c";
        at = put_record(at, 12, SOA, soa, sizeof soa - 1);
    }
    if (message[11]) at = put(at, "\0\0\x29\4\xd0\0\0\0\0\0\0", 11);
    return at - message;
}

static int forward(int port) {
    struct sockaddr_in address = {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}};
    int listener = socket(AF_INET, SOCK_DGRAM, 0), size = 1 << 22;
    setsockopt(listener, SOL_SOCKET, SO_RCVBUFFORCE, &size, sizeof size);
    if (bind(listener, (struct sockaddr *)&address, sizeof address)) return perror("bind"), 1;
    for (long total = 0;;) {
        struct pollfd waits[] = {{listener, POLLIN}, {STDIN_FILENO, POLLIN}};
        poll(waits, 2, -1);
        if (waits[1].revents) {
            if (read(STDIN_FILENO, &size, 1) < 1) return 0;
            dprintf(STDOUT_FILENO, "%ld\n", total);
        }
        int count = receive_all(listener);
        for (int n = 0; n < count; n++) vectors[n].iov_len = answer(buffers[n]);
        sendmmsg(listener, received, count, 0);
        total += count;
    }
}

static void begin(struct query *query) {
    static long turn;
    query->guest = NULL;
    if (once ? turn >= question_count : now > end) return;
    /* A guest asks two questions in a row, as stub resolvers do for A and AAAA. */
    struct guest *guest = query->guest = &guests[turn / 2 % guest_count];
    struct question *question = query->question = &questions[turn % question_count];
    const struct stub *stub = &stubs[turn / 2 % 5];
    byte *frame = query->frame, *message = frame + HEADERS;
    byte *at = put(put(frame, &server.mac, 6), &guest->mac, 6);
    at = put(at, "\x08\0\x45\0..\0\0\x40\0\x40\x11\0\0", 14);
    at = put(put(put(at, &guest->address, 4), &server.address, 4), "..\0\x35..\0\0..", 10);
    at = put(put(at, stub->flags, 2), stub->opt_size ? "\0\1\0\0\0\0\0\1" : "\0\1\0\0\0\0\0\0", 8);
    at = put(put(at, question->name, question->name_size), "..\0\1", 4);
    set16(at - 4, question->type);
    at = put(at, stub->opt, stub->opt_size);
    if (stub->opt_size > 11) set16(at - 4, random()), set16(at - 2, random());
    if (message[13] == '#') {
        uint64_t unique = (uint64_t)(began * 1000) << 28 | turn / 2;
        for (int n = 0; n < 16; n++) message[13 + n] = 'a' + (unique >> 4 * n & 15);
    }
    set16(message, query->id += AT_ONCE), set16(frame + 34, 32768 + random() % 28000);
    set16(frame + 16, at - frame - 14), set16(frame + 38, at - frame - 34);
    uint32_t sum = 0;
    for (int n = 14; n < 34; n += 2) sum += get16(frame + n);
    while (sum >> 16) sum = (sum & 0xffff) + (sum >> 16);
    set16(frame + 24, ~sum);
    query->to = (struct sockaddr_ll){AF_PACKET, htons(ETHERTYPE_IP), guest->index};
    query->vector = (struct iovec){frame, at - frame};
    unsent[unsent_count++].msg_hdr = (struct msghdr){&query->to, sizeof query->to, &query->vector, 1};
    query->asked = now, in_flight++, turn++;
}

static int is_right(struct query *query, const byte *frame, int size, int index) {
    struct question *question = query->question;
    const byte *asked = query->frame + HEADERS, *message = frame + HEADERS;
    int data_size = question->data_size, question_size = question->name_size + 4;
    byte address[16], *data = data_size ? question->data : address;
    if (!data_size) data_size = outside_address(asked + 12, question->type, address);
    if (index != query->guest->index || memcmp(frame + 30, &query->guest->address, 4)) return 0;
    if (memcmp(frame + 36, query->frame + 34, 2) || (get16(message + 2) & 0xfa0f) != 0x8000) return 0;
    if (memcmp(message + 12, asked + 12, question_size)) return 0;
    const byte *at = message + 12 + question_size, *last = frame + size;
    for (int count = get16(message + 6); count-- && at < last; at += 10 + get16(at + 8)) {
        while (at < last && *at && *at < 0xc0) at += 1 + *at;
        if (at + 12 > last) return 0;
        at += *at ? 2 : 1;
        if (at + 10 + get16(at + 8) > last) return 0;
        if (get16(at) == question->type && get16(at + 8) == data_size)
            if (!memcmp(at + 10, data, data_size)) return 1;
    }
    return !data_size && get16(message + 6) == 1; /* Only the alias. */
}

static int from_hex(const char *text, byte *data) {
    int size = 0;
    while (*text != '-' && sscanf(text + 2 * size, "%2hhx", data + size) == 1) size++;
    return size;
}

static int read_guest(struct guest *guest, const char *mac, const char *address) {
    return ether_aton_r(mac, &guest->mac) && inet_aton(address, &guest->address);
}

int main(int argc, char **argv) {
    if (argc == 3) return forward(atoi(argv[2]));
    char first[192], second[192];
    for (struct guest *each = guests; guest_count < MAX_GUESTS; each++, guest_count++) {
        if (scanf(" G %d %191s %191s", &each->index, first, second) != 3) break;
        if (!read_guest(each, first, second)) return 2;
    }
    for (struct question *each = questions; question_count < MAX_QUESTIONS; each++, question_count++) {
        if (scanf(" Q %191s %d %191s", first, &each->type, second) != 3) break;
        each->name_size = from_hex(first, each->name), each->data_size = from_hex(second, each->data);
    }
    if (argc != 5 || !guest_count || !question_count || !read_guest(&server, argv[3], argv[4])) return 2;
    int wire = socket(AF_PACKET, SOCK_RAW, htons(ETHERTYPE_IP)), size = 1 << 22;
    if (wire < 0) return perror("socket"), 1;
    setsockopt(wire, SOL_SOCKET, SO_RCVBUFFORCE, &size, sizeof size);
    once = !strcmp(argv[1], "once");
    began = now = seconds(CLOCK_MONOTONIC), end = began + atof(argv[2]);
    double cpu_before = seconds(CLOCK_PROCESS_CPUTIME_ID), patience = 3;
    for (int n = 0; n < AT_ONCE; n++) queries[n].id = n, begin(&queries[n]);
    while (in_flight && now < end + 2 * patience) {
        sendmmsg(wire, unsent, unsent_count, 0); /* What is not sent is counted as lost. */
        unsent_count = 0;
        /* A pause instead of a poll, so that the server does not pay for waking this process. */
        usleep(50);
        now = seconds(CLOCK_MONOTONIC);
        for (int n = 0, count = receive_all(wire); n < count; n++) {
            int id = get16(buffers[n] + HEADERS);
            struct query *query = &queries[id % AT_ONCE];
            if (!query->guest || query->id != id || get16(buffers[n] + 34) != 53) continue;
            is_right(query, buffers[n], received[n].msg_len, peers[n].sll_ifindex) ? answered++ : wrong++;
            in_flight--, begin(query);
        }
        for (struct query *query = queries; query < queries + AT_ONCE; query++)
            if (query->guest && now > query->asked + patience) lost++, in_flight--, begin(query);
    }
    double cpu = seconds(CLOCK_PROCESS_CPUTIME_ID) - cpu_before;
    printf("%ld %ld %ld %f %f\n", answered, wrong, lost + in_flight, now - began, cpu);
    return 0;
}

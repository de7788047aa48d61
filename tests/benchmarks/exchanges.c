/* Runs full DHCP exchanges for many guests in turn, and prints: done, wrong, seconds.
 *
 * Usage: exchanges arp|wait|once|cycle SECONDS NETMASK ROUTER, with a line
 * "IFINDEX MAC ADDRESS OPTIONS" for each guest on standard input. OPTIONS, in hex, go into each of
 * the guest's messages. Exchanges that have begun when the time is up are finished.
 *
 *   once   ends as soon as every guest has had a lease.
 *   wait   does the same, but asks again every 0.1 s, to find a server that is starting.
 *   arp    is like wait, but sends no DHCP: each guest asks for the MAC of 169.254.169.254.
 *   cycle  starts again with the first guest until the time is up.
 *
 * No request equals an earlier one, even apart from its xid: its padding ends in a serial number.
 */
#include <arpa/inet.h>
#include <linux/if_packet.h>
#include <net/ethernet.h>
#include <netinet/ether.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { DISCOVER = 1, OFFER = 2, REQUEST = 3, ACK = 5 };
enum { MAX_GUESTS = 1 << 16, AT_ONCE = 64, MAX_OPTIONS = 80 };
enum { HEADERS = 42, OPTIONS = HEADERS + 240, MIN_SIZE = 342, MAX_SIZE = 1514 };

struct guest {
    int index, options_size;
    struct ether_addr mac;
    struct in_addr address;
    unsigned char options[MAX_OPTIONS];
};
/* An xid's remainder by AT_ONCE is the number of its exchange. */
struct exchange { struct guest *guest; uint32_t xid; int awaited; double asked; };

static struct guest guests[MAX_GUESTS];
static struct exchange exchanges[AT_ONCE];
static struct in_addr netmask, router;
static int wire, count, cycle, arp, in_flight;
static double end;
static long done, wrong;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static unsigned char *put(unsigned char *at, int code, const void *value, int size) {
    *at++ = code, *at++ = size;
    return (unsigned char *)memcpy(at, value, size) + size;
}

static void put16(unsigned char *at, unsigned value) { at[0] = value >> 8, at[1] = value; }

/* A frame that cannot be sent is sent again later, like one that gets no reply. */
static void send_frame(struct exchange *exchange, unsigned char *frame, int size) {
    struct sockaddr_ll to = {AF_PACKET, 0, exchange->guest->index};
    memcpy(&to.sll_protocol, frame + 12, 2);
    memcpy(frame + 6, &exchange->guest->mac, 6);
    exchange->asked = now();
    sendto(wire, frame, size, 0, (struct sockaddr *)&to, sizeof to);
}

static void ask(struct exchange *exchange, unsigned char kind, const unsigned char *server) {
    /* From 0.0.0.0:68 to 255.255.255.255:67. */
    unsigned char frame[OPTIONS + MAX_OPTIONS + 20] = "\xff\xff\xff\xff\xff\xff......\x08\0"
        "\x45\0..\0\0\0\0\x40\x11..\0\0\0\0\xff\xff\xff\xff" "\0\x44\0\x43..\0\0" "\1\1\6";
    struct guest *guest = exchange->guest;
    memcpy(frame + HEADERS + 4, &exchange->xid, 4);
    memcpy(frame + HEADERS + 28, &guest->mac, 6);
    memcpy(frame + OPTIONS - 4, "\x63\x82\x53\x63", 4);
    unsigned char *at = put(frame + OPTIONS, 53, &kind, 1);
    if (server) at = put(put(at, 50, &guest->address, 4), 54, server, 4);
    at = (unsigned char *)memcpy(at, guest->options, guest->options_size) + guest->options_size;
    *at++ = 255;
    int size = at + 4 - frame < MIN_SIZE ? MIN_SIZE : at + 4 - frame;
    memcpy(frame + size - 4, &exchange->xid, 4);
    put16(frame + 16, size - 14), put16(frame + 38, size - 34);
    put16(frame + 24, ~(0x4500 + size - 14 + 0x4011)); /* The IP header's checksum. */
    exchange->awaited = kind == DISCOVER ? OFFER : ACK;
    send_frame(exchange, frame, size);
}

static void start(struct exchange *exchange) {
    unsigned char frame[HEADERS] = "\xff\xff\xff\xff\xff\xff......\x08\x06"
        "\0\1\x08\0\6\4\0\1" ".........." "\0\0\0\0\0\0\xa9\xfe\xa9\xfe";
    if (!exchange->guest) return;
    if (!arp) return ask(exchange, DISCOVER, NULL);
    memcpy(frame + 22, &exchange->guest->mac, 6);
    memcpy(frame + 28, &exchange->guest->address, 4);
    send_frame(exchange, frame, HEADERS);
}

static void next_guest(struct exchange *exchange) {
    static long turn;
    int is_over = now() > end || (!cycle && turn >= count);
    if (exchange->guest) done++, in_flight--;
    exchange->guest = is_over ? NULL : &guests[turn++ % count];
    in_flight += !is_over;
    exchange->xid += AT_ONCE;
    start(exchange);
}

/* Returns an option's value, if it is a whole number of units long. */
static const unsigned char *find(const unsigned char *frame, int size, int code, int unit) {
    for (int at = OPTIONS; at + 1 < size && frame[at] != 255; at += frame[at + 1] + 2)
        if (frame[at] == code && frame[at + 1] && frame[at + 1] % unit == 0)
            return at + 2 + frame[at + 1] <= size ? frame + at + 2 : NULL;
    return NULL;
}

static int has(const unsigned char *frame, int size, int code, struct in_addr address) {
    const unsigned char *value = find(frame, size, code, 4);
    return value && !memcmp(value, &address, 4);
}

static void receive(const unsigned char *frame, int size, int index) {
    uint32_t xid;
    if (size < OPTIONS || frame[HEADERS] != 2) return;
    memcpy(&xid, frame + HEADERS + 4, 4);
    struct exchange *exchange = &exchanges[xid % AT_ONCE];
    struct guest *guest = exchange->guest;
    if (!guest || exchange->xid != xid) return;
    const unsigned char *kind = find(frame, size, 53, 1), *server = find(frame, size, 54, 4);
    if (!kind || !server || index != guest->index
        || memcmp(frame + HEADERS + 16, &guest->address, 4)
        || memcmp(frame + HEADERS + 28, &guest->mac, 6)
        || !has(frame, size, 1, netmask) || !has(frame, size, 3, router)
        || !find(frame, size, 6, 4) || !find(frame, size, 51, 4)) {
        wrong++;
    } else if (*kind == exchange->awaited) {
        *kind == OFFER ? ask(exchange, REQUEST, server) : next_guest(exchange);
    }
}

static void receive_arp(const unsigned char *frame, int size, int index) {
    for (struct exchange *each = exchanges; each < exchanges + AT_ONCE; each++)
        if (size >= HEADERS && frame[21] == 2 && each->guest && each->guest->index == index)
            return next_guest(each);
}

static int read_guests(void) {
    char mac[18], address[16], hex[2 * MAX_OPTIONS + 1];
    for (struct guest *guest = guests; count < MAX_GUESTS; guest++, count++) {
        if (scanf("%d %17s %15s %160s", &guest->index, mac, address, hex) != 4) break;
        if (!ether_aton_r(mac, &guest->mac) || !inet_aton(address, &guest->address)) return 0;
        for (char *at = hex; at[0] && at[1]; at += 2)
            sscanf(at, "%2hhx", &guest->options[guest->options_size++]);
    }
    return count;
}

int main(int argc, char **argv) {
    if (argc != 5 || !inet_aton(argv[3], &netmask) || !inet_aton(argv[4], &router)) return 2;
    if (!read_guests()) return 2;
    cycle = !strcmp(argv[1], "cycle"), arp = !strcmp(argv[1], "arp");
    wire = socket(AF_PACKET, SOCK_RAW, htons(arp ? ETHERTYPE_ARP : ETHERTYPE_IP));
    if (wire < 0) return perror("socket"), 1;
    double began = now(), time = began;
    end = began + atof(argv[2]);
    /* Asking again soon finds a server that is starting, but would bury a slow one. */
    double patience = arp || !strcmp(argv[1], "wait") ? 0.1 : 2;
    /* No xid of an earlier run comes again, so neither does a request. */
    uint32_t first = (uint64_t)(began * 1e6) * AT_ONCE;
    for (int n = 0; n < AT_ONCE; n++) exchanges[n].xid = first + n, next_guest(&exchanges[n]);
    for (; in_flight && time < end + 5; time = now()) {
        poll(&(struct pollfd){wire, POLLIN}, 1, 10);
        for (int n = 0; n < 256; n++) {
            unsigned char frame[MAX_SIZE];
            struct sockaddr_ll from;
            socklen_t room = sizeof from;
            int size = recvfrom(wire, frame, MAX_SIZE, MSG_DONTWAIT, (void *)&from, &room);
            if (size <= 0) break;
            (arp ? receive_arp : receive)(frame, size, from.sll_ifindex);
        }
        for (int n = 0; n < AT_ONCE; n++)
            if (time > exchanges[n].asked + patience) start(&exchanges[n]);
    }
    printf("%ld %ld %f\n", done, wrong, time - began);
    return 0;
}

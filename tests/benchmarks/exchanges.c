/* Runs full DHCP exchanges for many guests in turn, and prints: done, wrong, seconds.
 *
 * Usage: exchanges once|repeat|vary SECONDS, with a line "IFINDEX MAC ADDRESS" for each guest on
 * standard input. `once` ends as soon as every guest has had a lease. `vary` makes each request
 * differ from all before it. Exchanges that have begun when the time is up are finished.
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
enum { MAX_GUESTS = 1 << 16, AT_ONCE = 64, HEADERS = 42, OPTIONS = HEADERS + 240, SIZE = 342 };

struct guest { int index; struct ether_addr mac; struct in_addr address; };
/* An xid's remainder by AT_ONCE is the number of its exchange. */
struct exchange { struct guest *guest; uint32_t xid; double asked; };

static struct guest guests[MAX_GUESTS];
static struct exchange exchanges[AT_ONCE];
static int wire, count, once, vary, in_flight;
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

static void ask(struct exchange *exchange, unsigned char kind, const unsigned char *server) {
    /* From 0.0.0.0:68 to 255.255.255.255:67, asking for a broadcast reply. */
    unsigned char frame[SIZE] = "\xff\xff\xff\xff\xff\xff......\x08\0"
        "\x45\0\x01\x48\0\0\0\0\x40\x11\x79\xa6\0\0\0\0\xff\xff\xff\xff" "\0\x44\0\x43\x01\x34\0\0"
        "\1\1\6\0....\0\0\x80";
    struct guest *guest = exchange->guest;
    if (!guest) return;
    struct sockaddr_ll to = {AF_PACKET, htons(ETHERTYPE_IP), guest->index};
    memcpy(frame + 6, &guest->mac, 6);
    memcpy(frame + HEADERS + 4, &exchange->xid, 4);
    memcpy(frame + HEADERS + 28, &guest->mac, 6);
    memcpy(frame + OPTIONS - 4, "\x63\x82\x53\x63", 4);
    unsigned char *at = put(frame + OPTIONS, 53, &kind, 1);
    at = put(at, 55, "\1\3\6\x0c\x0f\x1a\x1c\x79", 8);
    if (server) at = put(put(at, 50, &guest->address, 4), 54, server, 4);
    if (vary) at = put(at, 224, &exchange->xid, 4);
    *at = 255, exchange->asked = now();
    sendto(wire, frame, SIZE, 0, (struct sockaddr *)&to, sizeof to); /* On failure it is resent. */
}

static void begin(struct exchange *exchange) {
    static long turn;
    int is_over = once ? turn >= count : now() > end;
    exchange->guest = is_over ? NULL : &guests[turn++ % count];
    in_flight += !is_over;
    exchange->xid += AT_ONCE;
    ask(exchange, DISCOVER, NULL);
}

static const unsigned char *find(const unsigned char *frame, int size, int code) {
    for (int at = OPTIONS; at + 3 < size && frame[at] != 255; at += frame[at + 1] + 2)
        if (frame[at] == code) return frame + at + 2;
    return NULL;
}

static void receive(const unsigned char *frame, int size) {
    uint32_t xid;
    memcpy(&xid, frame + HEADERS + 4, 4);
    struct exchange *exchange = &exchanges[xid % AT_ONCE];
    const unsigned char *kind = find(frame, size, 53), *server = find(frame, size, 54);
    if (!kind || !server || !exchange->guest || exchange->xid != xid) return;
    if (memcmp(frame + HEADERS + 16, &exchange->guest->address, 4)) {
        wrong++;
    } else if (*kind == OFFER) {
        ask(exchange, REQUEST, server);
    } else if (*kind == ACK) {
        done++, in_flight--;
        begin(exchange);
    }
}

int main(int argc, char **argv) {
    char mac[18], address[16];
    for (struct guest *guest = guests; count < MAX_GUESTS; guest++, count++) {
        if (scanf("%d %17s %15s", &guest->index, mac, address) != 3) break;
        if (!ether_aton_r(mac, &guest->mac) || !inet_aton(address, &guest->address)) return 2;
    }
    if (argc != 3 || !count) return 2;
    if ((wire = socket(AF_PACKET, SOCK_RAW, htons(ETHERTYPE_IP))) < 0) return perror("socket"), 1;
    once = !strcmp(argv[1], "once"), vary = !strcmp(argv[1], "vary");
    double began = now(), time = began;
    end = began + atof(argv[2]);
    /* Asking again soon finds a server that is starting, but would bury a slow one. */
    double patience = once ? 0.1 : 2, last = once ? end : end + 5;
    /* No xid of an earlier run comes again, so neither does a request. */
    uint32_t first = (uint64_t)(began * 1e6) * AT_ONCE;
    for (int n = 0; n < AT_ONCE; n++) exchanges[n].xid = first + n, begin(&exchanges[n]);
    for (; in_flight && time < last; time = now()) {
        unsigned char frame[1514] = {0};
        poll(&(struct pollfd){wire, POLLIN}, 1, 10);
        for (int n = 0, size; n < 256 && (size = recv(wire, frame, 1514, MSG_DONTWAIT)) > 0; n++)
            receive(frame, size);
        for (int n = 0; n < AT_ONCE; n++)
            if (time > exchanges[n].asked + patience) ask(&exchanges[n], DISCOVER, NULL);
    }
    printf("%ld %ld %f\n", done, wrong, time - began);
    return 0;
}

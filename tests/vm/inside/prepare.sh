# Runs in the machine: makes it a Debian network node whose stock agents are running.
# /root/debian holds the files of Neutron's packages.

hostname "$HOST"
echo "$HOST" >/etc/hostname
echo "127.0.1.1 $HOST" >>/etc/hosts
printf 'auto eth0\niface eth0 inet static\naddress 192.0.2.2/24\n' >/etc/network/interfaces.d/eth0
ifup eth0

useradd --system --user-group --home-dir /var/lib/neutron --shell /bin/false neutron
install -d -o neutron -g neutron /var/lib/neutron
install -d -o neutron -g adm -m 750 /var/log/neutron
cd /root/debian
cp -r neutron-common/etc/neutron /etc/
install -m 440 neutron-common/etc/sudoers.d/* /etc/sudoers.d/
install neutron-common/usr/bin/neutron-rootwrap /usr/bin/
install -o root -g neutron -m 640 /root/config/* /etc/neutron/

for agent in neutron-metadata-agent neutron-dhcp-agent neutron-ovn-metadata-agent; do
    cp $agent/lib/systemd/system/$agent.service /lib/systemd/system/
    install /root/checkout/tests/vm/inside/stock.py /usr/bin/$agent
    sed -i "s|^ExecStart=.*|ExecStart=/usr/bin/$agent|" /lib/systemd/system/$agent.service
done
systemctl enable --now neutron-metadata-agent neutron-dhcp-agent openvswitch-switch

# What Neutron's Open vSwitch agent would do.
ovs-vsctl set-manager ptcp:6640:127.0.0.1 -- add-br br-int
